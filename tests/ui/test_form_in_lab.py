"""The Set up and Script tabs in real JupyterLab, with a stand-in for the hub that refuses every model."""

import json
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.hub import HubHandler
from support.lab import (
    busy_kernel,
    choose,
    in_kernel,
    open_workbench,
    replace_script,
    script_editor,
    script_text,
)
from transformers import BertConfig, BertModel

from workbench import Spec

pytestmark = pytest.mark.slow

ROWS = "review,mood,id\n" + "".join(f"good film {n},happy,{n}\nbad film {n},sad,-{n}\n" for n in range(40))
DROP = """(form, text) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([text], "dropped.csv"));
  form.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


class SearchableHub(HubHandler):
    commit = ""

    def do_GET(self):
        if self.path.startswith("/api/models?") and "search=tiny" in self.path:
            sizes = {"parameters": {"BF16": 1_700_000_000}, "total": 1_700_000_000}
            self.answer(json.dumps([{"id": "someone/tiny-chat", "safetensors": sizes}]).encode())
        else:
            self.send_error(403)

    do_HEAD = do_GET


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Its cache holds one small BERT."""
    cached = tmp_path / ".hub" / "models--me--tiny-bert"
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertModel(BertConfig(vocab_size=384, **sizes))
    model.save_pretrained(cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    with ThreadingHTTPServer(("127.0.0.1", 0), SearchableHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(cached.parent))
        monkeypatch.setenv("HF_TOKEN", "dummy")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield model.num_parameters()
        server.shutdown()


def button(page, name):
    return page.locator(".wb-root").get_by_role("button", name=name, exact=True)


def box(page, key):
    return page.locator(f"[data-key={key}] input")


def see_verdict(page, text):
    expect(page.locator(".wb-verdict .wb-readiness")).to_have_text(text)


def see_all_on_one_screen(page):
    for key in ("model", "train", "tuning", "strategy", "precision", "offload"):
        expect(page.locator(f"[data-key={key}]")).to_be_in_viewport(ratio=1, timeout=5000)
    for part in (page.locator(".wb-verdict"), button(page, "Launch"), page.locator(".jp-FileBrowser")):
        expect(part).to_be_in_viewport(ratio=0.99, timeout=5000)


def it_fits_one_screen_and_launch_stays_in_view_when_it_does_not(page):
    see_all_on_one_screen(page)
    page.set_viewport_size({"width": 900, "height": 900})
    page.locator(".wb-viewer").scroll_into_view_if_needed()
    expect(page.locator("[data-key=model]")).not_to_be_in_viewport()
    expect(page.locator(".wb-launch-bar")).to_be_in_viewport(ratio=0.99)
    page.set_viewport_size({"width": 1440, "height": 900})
    page.locator(".jp-WindowedPanel-outer").evaluate("notebook => notebook.scrollTo(0, 0)")


def help_shows_for_one_field_and_a_box_can_be_undone(page):
    page.locator("[data-key=precision]").get_by_role("radio", name="fp32").focus()
    expect(page.locator(".wb-form .wb-help:visible")).to_have_count(1)
    expect(page.locator("[data-key=precision] .wb-help")).to_be_visible()
    expect(page.locator("[data-key=strategy] .wb-remark")).to_have_text("Auto chose DDP")
    box(page, "devices").press_sequentially("many")
    page.keyboard.press("Enter")
    expect(page.locator("[data-key=devices] .wb-mistake")).to_contain_text("Devices cannot be 'many'")
    expect(button(page, "Launch")).to_be_disabled()
    page.keyboard.press("Control+z")
    expect(box(page, "devices")).to_have_value("")
    page.keyboard.press("Enter")
    see_verdict(page, "Ready to launch")


def keys_work_the_choices_and_not_the_notebook(page):
    strategy = page.locator("[data-key=strategy]")
    strategy.get_by_role("radio", name="Auto").focus()
    for key in ("m", "d", "d", "ArrowDown"):
        page.keyboard.press(key)
    expect(strategy.get_by_role("radio", name="DDP")).to_be_checked()
    page.keyboard.press("ArrowLeft")
    expect(strategy.locator(".wb-remark")).to_have_text("Auto chose DDP")


def a_model_data_and_columns_are_picked(page, parameters):
    box(page, "model").click()
    expect(page.get_by_role("option", name="Qwen/Qwen2.5-7B-Instruct")).to_contain_text("7.62 B parameters")
    box(page, "model").fill("tiny")
    expect(page.get_by_role("option", name="someone/tiny-chat")).to_contain_text("1.7 B parameters")
    page.get_by_role("option", name=f"me/tiny-bert {parameters:,} parameters").click()
    expect(page.locator("[data-place=model]")).to_contain_text("Reset 6 of the starter job's settings")

    Path("my data").mkdir()
    Path("my data/rows.csv").write_text(ROWS)
    button(page, "Browse…").click()
    page.get_by_role("option", name="my data/").click()
    page.get_by_role("option", name="rows.csv").click()
    expect(page.locator(".wb-first-rows td").first).to_have_text("good film 0")
    expect(page.locator(".wb-plan")).not_to_contain_text("n_layer")
    see_all_on_one_screen(page)
    box(page, "target").click()
    page.get_by_role("option", name="mood").click()
    box(page, "text").click()
    for column in ("id", "review"):
        page.locator("[data-key=text]").get_by_role("option", name=column).click()
    expect(box(page, "text")).to_have_value("id, review")
    expect(page.locator(".wb-first-rows .wb-role")).to_have_text(["text", "target", "text"])

    large = ROWS + "".join(f"{'long ' * 600},sad,{n}\n" for n in range(800))  # It travels in two pieces.
    page.locator(".wb-form").evaluate(DROP, large)
    expect(box(page, "train")).to_have_value("dropped.csv")
    assert Path("dropped.csv").read_text() == large
    Path("dropped.csv").write_text(ROWS)
    page.evaluate("jupyterapp.commands.execute('filebrowser:refresh').then(() => null)")
    page.locator(".jp-DirListing-item", has_text="my data").hover()
    page.mouse.down()
    place = box(page, "train").bounding_box()
    page.mouse.move(place["x"] + 20, place["y"] + 10, steps=5)
    page.mouse.up()
    expect(box(page, "train")).to_have_value("my data")


def one_problem_leads_and_a_full_size_preset_offers_its_laptop_size(page):
    start = page.locator(".wb-form").get_by_label("Start from")
    start.select_option("A GPT-2 of the ZeRO paper, full size")
    expect(button(page, "Use the laptop size")).to_be_visible()
    expect(page.locator(".wb-problems .wb-callout:visible")).to_have_count(1)
    page.locator(".wb-more-problems summary").click()
    said = page.locator(".wb-problems").inner_text()
    assert "the hub refuses access" in said and not any(jargon in said for jargon in ("403", "`", "must_fit")), said
    button(page, "Use the laptop size").click()
    expect(start).to_have_value("A GPT-2 of the ZeRO paper, laptop size")


def loading_lists_the_changes_beside_its_button_and_saving_keeps_comments(page):
    told = page.locator("[data-place=settings]")
    tiny = "model_overrides = {n_layer = 1, n_embd = 16, n_head = 2, vocab_size = 384}\nmax_rows = 100\n"
    Path("job.toml").write_text(f"# Mine.\nmodel = 'gpt2'\ninit = 'random'\ntokenizer = 'bytes'\n{tiny}")
    Path("ds.json").write_text('{"optimizer": {"type": "AdamW", "params": {"lr": 3e-5, "weight_decay": "auto"}}}')
    button(page, "Load").click()
    expect(told.get_by_role("link")).to_have_text("job.toml")
    page.get_by_label("Settings file").fill("ds.json")
    button(page, "Load").click()
    expect(told.get_by_role("row", name="Learning rate").locator("td")).to_have_text(["Learning rate", "Auto", "3e-5"])
    expect(told).to_be_in_viewport(ratio=0.99)
    button(page, "Save").click()
    expect(told).to_contain_text("Updated job.toml")
    assert Path("job.toml").read_text().startswith("# Mine.\n") and Spec.load("job.toml").learning_rate == 3e-5
    choose(page, "strategy", "FSDP")
    expect(told).to_be_hidden()
    see_verdict(page, "Ready to launch")


def a_busy_kernel_is_waited_for_in_plain_sight(page):
    with busy_kernel(page):
        choose(page, "strategy", "DDP")
        see_verdict(page, "Waiting for the kernel…")
        expect(page.locator(".wb-line")).to_contain_text("Waiting for the kernel")
    see_verdict(page, "Ready to launch")
    expect(page.locator(".wb-reason")).to_contain_text("DDP")
    expect(page.locator(".wb-line")).to_be_hidden()


def the_script_is_edited_in_a_code_editor(page, until):
    def exported():
        """What the kernel holds, which is also what Launch uses."""
        Path("train.py").unlink(missing_ok=True)
        button(page, "Export").click()
        return until(lambda: page.wait_for_timeout(20) or (Path("train.py").exists() and Path("train.py").read_text()))

    page.get_by_role("tab", name="Script").click()
    generated, fold = exported(), page.locator(".wb-runtime-fold")
    assert script_text(page) == generated
    expect(fold).to_contain_text("Show the runtime")
    script_editor(page).press("Control+Home")
    with busy_kernel(page):  # It answers late, so that echoes of old text arrive in the middle of later typing.
        page.keyboard.type("if", delay=400)
    page.keyboard.type(" 1:\n", delay=200)
    page.keyboard.press("Tab")
    page.keyboard.type("pass")
    edited = f"if 1:\n        pass{generated}"
    assert exported() == edited
    expect(fold).to_contain_text("Show the runtime")

    replace_script(page, "run = Runtime()\n")
    expect(page.locator(".wb-script")).to_contain_text("uses the class Runtime, but no longer contains it")
    page.keyboard.press("Control+z")
    assert exported() == edited
    for undo in (lambda: page.keyboard.press("Control+z"), button(page, "Undo").click):
        button(page, "Discard my edits").click()
        see_verdict(page, "Ready to launch")
        assert script_text(page) == generated
        undo()
        see_verdict(page, "Your edited script")
        assert script_text(page) == edited

    page.get_by_role("tab", name="Set up").click()
    expect(page.locator(".wb-plan")).to_contain_text("no figures for your script")
    for figures in (".wb-fit", ".wb-plan-details", ".wb-options", ".wb-data"):
        expect(page.locator(figures)).to_be_hidden()
    return edited


def without_the_extension_a_restart_disconnects_it_and_loses_nothing(page, edited):
    in_kernel(page, "await kernel.restart();")
    see_verdict(page, "Disconnected")
    expect(button(page, "Launch edited script")).to_be_disabled()
    expect(box(page, "model")).to_be_disabled()
    expect(page.locator(".wb-rescue pre")).to_contain_text("learning_rate=3e-05")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download your edited script").click()
    assert download.value.path().read_text() == edited


def test_a_newcomer_sets_up_a_job_and_edits_its_script(page, hub, until):
    """One test, because a server and a page cost more than all of its steps."""
    page.set_viewport_size({"width": 1440, "height": 900})
    page.add_style_tag(content=".Toastify { display: none; }")  # JupyterLab's own question about its news.
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")
    count_pings = "window.pings += message.content.data?.content?.action === 'ping'"
    in_kernel(page, f"window.pings = 0; kernel.anyMessage.connect((_, {{msg: message}}) => {count_pings});")
    # The cell keeps the kernel busy just as the widget appears.
    cell = "import time, workbench\ndisplay(workbench.Workbench())\ntime.sleep(3)"
    page.evaluate("cell => jupyterapp.shell.currentWidget.model.cells.get(0).sharedModel.setSource(cell)", cell)
    open_workbench(page)
    expect(page.locator(".wb-line")).to_be_hidden()
    assert page.evaluate("pings") < 10
    it_fits_one_screen_and_launch_stays_in_view_when_it_does_not(page)
    help_shows_for_one_field_and_a_box_can_be_undone(page)
    keys_work_the_choices_and_not_the_notebook(page)
    a_model_data_and_columns_are_picked(page, hub)
    one_problem_leads_and_a_full_size_preset_offers_its_laptop_size(page)
    loading_lists_the_changes_beside_its_button_and_saving_keeps_comments(page)
    a_busy_kernel_is_waited_for_in_plain_sight(page)
    edited = the_script_is_edited_in_a_code_editor(page, until)
    without_the_extension_a_restart_disconnects_it_and_loses_nothing(page, edited)
