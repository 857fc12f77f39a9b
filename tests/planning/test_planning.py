"""What is settled, and what is refused, before a launch."""

from dataclasses import astuple

import pytest
from support.jobs import needs_libaio
from support.tiny import make_rows, write_rows

from workbench import Spec, export, launch, plan
from workbench.errors import UserError
from workbench.hardware import Gpu, Hardware
from workbench.planning.planner import plan_on
from workbench.planning.probe.lookup import look_up
from workbench.presets import STARTER

GIB = 2**30
LAPTOP = Hardware((), 2, 16 * GIB)
H100 = Gpu("NVIDIA H100", 80 * GIB, (9, 0))
V100 = Gpu("Tesla V100", 32 * GIB, (7, 0))


def server(*gpus):
    return Hardware(gpus, 16, 256 * GIB)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"strategy": "ddp", "offload": "optimizer"}, "DDP cannot offload"),
        pytest.param({"strategy": "fsdp", "offload": "nvme"}, "FSDP cannot offload to NVMe", marks=needs_libaio),
        ({"strategy": "zero2", "offload": "all"}, "ZeRO-2 cannot offload the weights"),
        ({"precision": "fp16"}, "fp16 needs a GPU"),
        ({"devices": 3}, "3 devices cannot share a batch_size of 16"),
        ({"devices": 2, "micro_batch_size": 3}, "micro-batch size of 3 does not divide"),
        ({"devices": [0, 1]}, "has 0 GPUs"),
        ({"max_length": 256}, "only 128 positions"),
        ({"task": "seq2seq"}, "cannot learn seq2seq"),
        ({"model_overrides": {"vocab_size": 100, "n_layer": 1}}, "Raise vocab_size"),
        ({"quantize": "nf4", "tuning": "lora"}, "loaded from a file can be quantized"),
        ({"average": "greedy_soup"}, "keep_best to 2"),
        ({"gpu": "H1000"}, "Did you mean 'H100'"),
        ({"strategy": "zero2", "deepspeed": {"gradient_clipping": 2, "steps_per_print": 5}}, "set clip"),
        ({"strategy": "zero2", "deepspeed": {"zero_optimization": {"reduce_bucket_size": "auto"}}}, "Trainer"),
        ({"metric": "accuracy"}, "has no accuracy"),
        ({"source_language": "en"}, "takes no language codes"),
        ({"model": "llama", "model_overrides": {"num_hidden_layers": 1}, "tuning": "bit_fit"}, "nothing to train"),
    ],
)
def test_a_refusal_names_the_cause_and_its_fix_works(changes, words):
    spec = STARTER.replace(**changes)
    (error,) = plan_on(LAPTOP, spec).errors
    assert words in error.message
    assert not plan_on(LAPTOP, spec.replace(**error.fix)).errors


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_overrides": {"n_layers": 2}}, "Did you mean 'n_layer'"),
        ({"model_overrides": {"n_embd": 100, "n_head": 3}}, "divisible"),
        ({"model": "./no/such/folder"}, "There is no model at"),
        ({"keep_best": 1, "validation_share": 0}, "need validation rows"),
        ({"logger": "no.such.Logger"}, "Cannot import the logger"),
        ({"test": {"../up": "sample:pydoc"}}, "cannot be named"),
    ],
)
def test_a_refused_job_leaves_no_run(changes, words, tmp_path):
    with pytest.raises(UserError, match=words):
        launch(STARTER.replace(**changes), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_script_for_another_machine_can_be_exported(tmp_path):
    assert (
        'precision: str = "fp16"' in export(STARTER.replace(precision="fp16", devices=8), tmp_path / "t.py").read_text()
    )


def test_auto_keeps_t5_out_of_fp16(tiny, rows_file):
    spec = Spec(model=tiny["t5"], train=rows_file(24), text="text", target="answer", compile=False)
    assert [plan_on(server(gpu), spec).spec.precision for gpu in (H100, V100)] == ["bf16", "fp32"]
    assert any(
        "overflow" in problem.message for problem in plan_on(server(V100), spec.replace(precision="fp16")).problems
    )


@pytest.mark.parametrize(
    ("model", "found"),
    [("llama", (1, 0)), ("t5", (1, 0)), ("gemma2", (1, 30)), ("cohere", (1 / 16, 0)), ("bart", None)],
)
def test_the_loss_is_fused_only_where_it_is_known_what_becomes_of_the_logits(rows_file, model, found):
    target = "answer" if model in ("t5", "bart") else ""
    spec = Spec(model=model, init="random", tokenizer="bytes", train=rows_file(24), text="text", target=target)
    job = look_up(spec).job
    assert (job.logit_transform and astuple(job.logit_transform)) == found
    assert job.choices().fused_loss == bool(found)


def test_layerdrop_is_turned_off_and_said(rows_file):
    spec = Spec(model="m2m_100", init="random", tokenizer="bytes", train=rows_file(24), text="text", target="answer")
    result = plan(spec)
    assert '"encoder_layerdrop": 0.0' in result.script
    assert any("LayerDrop is turned off" in problem.message for problem in result.problems)


def test_a_prompt_that_leaves_no_room_is_reported_and_the_answer_kept(tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"q": "x" * 40, "a": "yes"}, {"q": "y", "a": "no"}])
    result = plan(Spec(model=tiny["gpt2"], task="causal_lm", train=rows, text="q", target="a", max_length=16))
    assert any("1 of 2 training rows, the prompt leaves no room" in problem.message for problem in result.problems)
    assert result.examples(1) == [{"text": "x" * 11 + "\nyes</s>", "trained": ["yes</s>"]}]


def test_a_template_is_filled_by_plain_substitution(tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"a": "{b}", "b": "two", "label": label} for label in "xy"])
    spec = Spec(model=tiny["bert"], train=rows, target="label", prompt="{a} or {b}? {0} {")
    assert plan(spec).examples()[0]["text"].startswith("{b} or two? {0} {</s>")


def test_a_changed_file_is_planned_again(tiny, tmp_path):
    spec = Spec(model=tiny["bert"], train=tmp_path / "rows.jsonl", text="text", target="label", batch_size=10)
    for count, steps in ((20, 2), (40, 4)):
        write_rows(tmp_path / "rows.jsonl", make_rows(count))
        assert plan(spec).total_steps == steps
