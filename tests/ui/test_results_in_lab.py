"""What follows training, in real JupyterLab, with a real chat model."""

from pathlib import Path

import pandas
import pytest
from playwright.sync_api import expect
from support.chat import assistant, user
from support.lab import kernel_says, open_workbench
from support.ollama import PROGRAM, ask_ollama, ollama  # noqa: F401 - a fixture
from support.stored import store_results
from support.tiny import write_rows

from workbench import Spec, list_runs
from workbench.runs.store import events

pytestmark = pytest.mark.slow

MARKUP = "<b>x</b><img src=x onerror=alert(1)>"
OURS_ONLY = ".wb-root :is(img, a:not(.wb-file), .wb-cell b, .wb-class-name b, .wb-samples b, .wb-transcript b)"
LONG = 900_000  # In milliseconds. The model may have to be downloaded first.
ENDED = "[data-progress=done], [data-progress=failed]"
ANSWER = "<b>Arr!</b>"
THINGS = ["cat", "dog", "sun", "tea", "map", "sea", "oak", "hat", "pen", "fog", "ice", "jam", "key", "net"]
ROWS = [{"id": f"={thing}", "messages": [user(f"<i>{thing}?"), assistant(ANSWER)]} for thing in THINGS]
SYSTEM = {"role": "system", "content": "Hi"}  # The template's own is five times as long as these rows.


@pytest.fixture
def ollama_host(request):
    """None where Ollama is absent. It must come before the server, whose kernels inherit OLLAMA_HOST."""
    return request.getfixturevalue("ollama") if PROGRAM else None


def button(page, name):
    return page.locator(".wb-root").get_by_role("button", name=name, exact=True)


def open_tab(page, *names):
    for name in names:
        page.locator(".wb-root").get_by_role("tab", name=name, exact=True).click()


def wait_long_for(page, selector, text=""):
    """Over minutes, `expect` would take more CPU time than the training does."""
    is_there = "([selector, text]) => document.querySelector(selector)?.textContent.includes(text)"
    page.wait_for_function(is_there, arg=[selector, text], polling=500, timeout=LONG)


def wait_for_the_end(page, heading=""):
    wait_long_for(page, ".wb-monitor:is([data-status=finished], [data-status=failed]) .wb-run-heading", heading)
    assert list_runs()[0].status == "finished", repr(list_runs()[0])
    return list_runs()[0]


def click_loss(page, trace, point):
    markers = page.locator("[data-plot=loss]")
    markers.scroll_into_view_if_needed()
    place = markers.evaluate(
        """(plot, [trace, point]) => {
          const { xaxis, yaxis } = plot._fullLayout, { x, y } = plot.data.find(({ name }) => name === trace);
          return { x: xaxis._offset + xaxis.d2p(x[point]), y: yaxis._offset + yaxis.d2p(y[point]) };
        }""",
        [trace, point],
    )
    markers.click(position=place, delay=100)  # Plotly takes a moment to find the point under the pointer.


def see_rows_of_step(page, run, step):
    expect(page.get_by_label("Step whose rows to show")).to_have_value(str(step))
    wait_long_for(page, ".wb-step-rows :is(td, .wb-callout)")
    shown = page.locator(".wb-step-rows td:first-child").all_inner_texts()
    assert repr(shown) == kernel_says(page, f"Run({run.folder.name!r}).rows({step})['id'].tolist()")


def it_trains_and_shows_its_answers_and_a_steps_rows(page):
    rows = [row | {"messages": [SYSTEM, *row["messages"]]} for row in ROWS]
    train, validation = write_rows(Path("train.jsonl"), rows[:4]), write_rows(Path("validation.jsonl"), rows[4:])
    Spec(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", train=train, validation=validation, tuning="lora", max_length=32,
        batch_size=2, max_steps=6, eval_every=6, learning_rate=3e-3, schedule="constant", warmup=0, sample_answers=1,
    ).save("job.toml")  # fmt: skip
    cell = "import sys\nfrom workbench import Run, Workbench\nWorkbench('job.toml')"
    page.locator(".jp-Notebook .cm-content").first.fill(cell)
    open_workbench(page)
    button(page, "Launch").click()
    run = wait_for_the_end(page)

    page.wait_for_function("document.querySelector('[data-plot=loss]').data?.[1]?.x.join() === '0,6'")
    expect(page.locator(".wb-answers .wb-speaker")).to_have_text(["Step 6", "Step 0 · before training"])
    expect(page.locator(".wb-question")).to_contain_text(ANSWER)
    click_loss(page, "training", 2)
    see_rows_of_step(page, run, 3)
    expect(page.locator(".wb-step-rows .wb-turns").first).to_contain_text(f"assistant{ANSWER}")
    assert page.locator(OURS_ONLY).count() == 0
    return run


def before_and_after_are_side_by_side_with_the_worst_rows(page, run):
    button(page, "See the results").click()
    expect(page.locator(".wb-changes .wb-callout")).to_contain_text("Training helped: loss")
    losses = [event["loss"] for event in events.EventReader(run.folder / "events.jsonl").read() if "split" in event]
    shown = page.locator(".wb-changes tbody tr").first.locator("td").all_inner_texts()
    assert (shown[0], shown[-1]) == ("Loss", "better")
    assert [float(cell) for cell in shown[1:3]] == pytest.approx(losses, rel=1e-3)

    open_tab(page, "Failures")
    worst = pandas.read_parquet(run.folder / "validation" / "after.parquet").loss.idxmax()
    expect(page.locator(".wb-failures td.wb-theirs").first).to_have_text(ROWS[4 + worst]["id"])


def each_model_answers_from_its_own_history(page, run):
    def ask(text, turn):
        page.get_by_label("Your message").fill(text)
        page.keyboard.press("Enter")
        wait_long_for(page, f".wb-transcript > :nth-child({turn}) [data-side=base]:is({ENDED})")
        assert page.locator(".wb-answer[data-progress=done]").count() == 2 * turn
        return [page.locator(f"[data-side={side}] > p").last.text_content() for side in ("base", "tuned")]

    open_tab(page, "Chat")
    page.get_by_text("System prompt and sampling").click()
    page.get_by_label("System prompt").fill(SYSTEM["content"])
    page.get_by_label("Max new tokens").fill("10")
    base, tuned = ask("<i>owl?", 1)
    assert tuned == ANSWER != base
    expect(page.get_by_label("Your message")).to_have_value("")
    again, _ = ask("Say that again.", 2)
    history = [SYSTEM, user("<i>owl?"), assistant(base), user("Say that again.")]
    asked = f"Run({run.folder.name!r}).chat({history!r}, base=True, max_new_tokens=10)"
    assert kernel_says(page, asked) == repr(again)
    assert page.locator(OURS_ONLY).count() == 0

    button(page, "Clear").click()
    expect(page.locator(".wb-answer")).to_have_count(0)
    page.get_by_label("Max new tokens").fill("400")
    page.get_by_label("Your message").fill("Tell me a long story.")
    button(page, "Send").click()
    expect(page.locator("[data-side=base][data-progress=writing] > p")).to_be_visible()
    button(page, "Stop").click()
    expect(page.locator("[data-side=base][data-progress=stopped] > p")).to_be_visible()


def it_is_shipped_and_checked(page, host):
    open_tab(page, "Ship")
    page.get_by_role("radio", name="Hugging Face Hub").check()
    expect(button(page, "Upload privately")).to_be_visible()
    page.get_by_role("radio", name="Ollama" if host else "Merged model").check()
    page.get_by_label("Model name" if host else "Folder", exact=True).fill("pirate")
    button(page, "Create and check" if host else "Write and check").click()
    wait_long_for(page, ".wb-shipment .wb-callout")
    assert "pirate. Every check passed" in page.locator(".wb-shipment").inner_text()
    if host:
        assert [model["name"] for model in ask_ollama(host, "tags")["models"]] == ["pirate:latest"]
    else:
        assert Path("pirate", "config.json").is_file()


def a_fork_draws_its_parents_curve_before_its_own(page, parent):
    open_tab(page, "Fork")
    expect(page.locator(".wb-results").get_by_label("Start from")).to_have_text("Step 6, with the optimizer state")
    page.get_by_label("More steps").fill("2")
    page.locator(".wb-results").get_by_label("Learning rate").fill("1e-4")
    button(page, "Add a key").click()
    page.get_by_label("Key to change").fill("sample_answers")
    page.locator(".wb-results").get_by_label("Its value").fill("0")
    button(page, "Launch the fork").click()
    fork = wait_for_the_end(page, f"forked from {parent.folder.name} at step 6")

    assert fork.metrics[["step", "learning_rate"]].values.tolist() == [[7, 1e-4], [8, 1e-4]]
    assert Spec.load(fork.folder / "spec.toml").sample_answers == 0
    expect(page.locator(".wb-activity")).to_contain_text("Step 8 of 8 (2 of this run's 2)")
    expect(page.locator(".wb-monitor .wb-note")).to_contain_text("with its optimizer state")
    drawn = "document.querySelector('[data-plot=loss]').data.map(({name, x}) => `${name} ${x}`).join('; ')"
    curves = "training 7,8; validation 6,8; parent's training 1,2,3,4,5,6; parent's validation 0,6"
    page.wait_for_function(f"curves => {drawn} === curves", arg=curves)
    click_loss(page, "parent's training", 1)
    see_rows_of_step(page, parent, 2)


def a_classifiers_cells_open_their_rows_and_its_names_stay_text(page):
    names, folder = [MARKUP, "=1+1", "$x^2$"], Path("runs", "made-up")
    folder.mkdir()
    events.append(folder / "events.jsonl", "end", status="finished")
    records = [{MARKUP: f"{MARKUP} {at}"} for at in range(33)]
    predicted = {"prediction": [names[1]] * 33, "loss": [float(at) for at in range(33)]}
    store_results(folder, names * 11, predicted, records=records, layout="labels", labels=names)
    open_tab(page, "Results", "Failures")
    page.get_by_label("Run", exact=True).select_option(label="made-up")

    expect(page.locator(".wb-matrix thead th")).to_have_text(names)
    button(page, f"True {MARKUP}, predicted =1+1: 11").click()
    theirs = page.locator(".wb-failures td.wb-theirs")
    expect(theirs).to_have_text([f"{MARKUP} {at}" for at in range(30, 0, -3)])
    page.locator(".wb-failures").get_by_role("button", name="Next").click()
    expect(theirs).to_have_text([f"{MARKUP} 0"])
    assert page.locator(OURS_ONLY).count() == 0
    open_tab(page, "Chat")
    expect(page.locator(".wb-results .wb-empty:visible")).to_contain_text("This run has no saved model")


def test_a_chat_model_is_trained_compared_talked_to_shipped_and_forked(ollama_host, page):
    """One test, because each step needs the run, and a server and a page cost more than most of them."""
    run = it_trains_and_shows_its_answers_and_a_steps_rows(page)
    before_and_after_are_side_by_side_with_the_worst_rows(page, run)
    each_model_answers_from_its_own_history(page, run)
    it_is_shipped_and_checked(page, ollama_host)
    a_fork_draws_its_parents_curve_before_its_own(page, run)
    a_classifiers_cells_open_their_rows_and_its_names_stay_text(page)
    assert kernel_says(page, "'torch' in sys.modules") == "False"
