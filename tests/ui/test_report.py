"""A run's report, opened in Chromium with no server."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.stored import store_results

from workbench.presets import STARTER
from workbench.runs.store import events
from workbench.ui.report import save_report

CHROMIUM = shutil.which("chromium")


@pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")
@pytest.mark.slow
def test_shows_the_curves_the_log_and_the_settings_with_no_request(tmp_path):
    hostile = "</script><img src=x>"
    STARTER.replace(prompt=hostile).save(tmp_path / "spec.toml")
    (tmp_path / "output.log").write_text(hostile + "\n")
    events.append(tmp_path / "events.jsonl", "start", format=1, step=0, total_steps=3, world_size=1)
    for step in (1, 2, 3):
        events.append(tmp_path / "events.jsonl", "step", step=step, loss=6 / step, memory=[2**30], **{hostile: step})
    events.append(tmp_path / "events.jsonl", "samples", step=3, prompts=["Hi"], references=[""], answers=[hostile])
    store_results(tmp_path, "ab", {}, {}, task="causal_lm", layout="chat", metrics={hostile: 1.0})
    events.append(tmp_path / "events.jsonl", "end", step=3, status="finished")
    report = save_report(tmp_path)

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"]).new_page()
        seen = []
        page.on("request", lambda request: seen.append(request.url))
        page.on("pageerror", seen.append)
        page.goto(report.as_uri(), timeout=120_000)
        page.wait_for_function("document.querySelector('[data-plot=loss]').data?.[0].y.join() === '6,3,2'")
        page.wait_for_function("document.querySelector('[data-metric]').data?.[0].y.join() === '1,2,3'")
        expect(page.locator(".wb-custom-plots figcaption")).to_have_text(hostile)
        expect(page.locator(".wb-answers p")).to_have_text(hostile)
        expect(page.locator(".wb-changes td").first).to_have_text(hostile)
        for text in page.locator(".wb-log").all():
            expect(text).to_contain_text(hostile)
        expect(page.get_by_role("button")).to_have_count(0)
        assert seen == [report.as_uri()]
        expect(page.get_by_text("Trust HTML")).to_have_count(0)

        still = page.context.browser.new_page(java_script_enabled=False)  # As in JupyterLab, until it is trusted.
        still.goto(report.as_uri(), timeout=120_000)
        expect(still.get_by_text("press Trust HTML")).to_be_visible()
        expect(still.locator(".wb-value").first).to_have_text("2.000")
        expect(still.locator("figcaption")).to_have_text(["Loss", "Memory per device", hostile])
        assert len(still.locator("polyline").first.get_attribute("points").split()) == 3
        assert still.locator("img").count() == 0
    assert str(tmp_path) not in report.read_text()
