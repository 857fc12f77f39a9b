"""Strategy, device count, micro-batch and offload never change the result."""

import pytest
import torch
from support.jobs import EVERYTHING, as_if_large, train_all, two_ranks
from support.reference import language_batch, load_language_model, train_plainly
from support.tiny import make_rows

from workbench import Spec

LAYOUTS = [
    "ddp/none", "fsdp/none", "fsdp/all", "zero1/none", "zero1/optimizer", "zero2/none", "zero2/optimizer",
    "zero3/none", "zero3/optimizer", "zero3/all", "zero3/nvme",
]  # fmt: skip
MODELS = ["gpt2", "llama", "t5"]
# Where the optimizer's state lies has nothing to do with the architecture, so those layouts take one model each.
ONE_MODEL = {"zero1/optimizer": "gpt2", "zero2/optimizer": "llama", "zero3/optimizer": "gpt2", "zero3/nvme": "llama"}
CASES = [(name, layout) for name in MODELS for layout in LAYOUTS if EVERYTHING or ONE_MODEL.get(layout, name) == name]
ROWS, VALIDATION_ROWS = 19, 5  # The last step of an epoch has 3 rows, and leaves a rank and a pass empty.


@pytest.fixture(scope="module")
def specs(tiny, rows_file):
    shared = Spec(
        train=rows_file(ROWS), validation=rows_file(VALIDATION_ROWS, seed=1), text="text", dropout=0, generate=False,
        batch_size=8, micro_batch_size=2, epochs=2, learning_rate=1e-3, schedule="constant", warmup=0, clip=0.5,
        weight_decay=0.1, precision="fp32", compile=False,
    )  # fmt: skip
    return {name: shared.replace(model=tiny[name], target="answer" if name == "t5" else "") for name in MODELS}


@pytest.fixture(scope="module")
def references(specs):
    return {name: train_plainly(spec, make_rows(ROWS)) for name, spec in specs.items()}


@pytest.fixture(scope="module")
def results(specs, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("parity"), {}
    for name, layout in CASES:
        strategy, offload = layout.split("/")
        jobs[f"{name}/{layout}"] = specs[name].replace(strategy=strategy, offload=offload, devices=two_ranks())
    alone = {f"{name}/alone": spec.replace(micro_batch_size=8) for name, spec in specs.items()}
    alone["t5/alone"] = alone["t5/alone"].replace(activation_checkpointing="50%")
    return train_all(folder, jobs, ranks=2, alone=alone, edit=as_if_large)


@pytest.mark.parametrize(("name", "layout"), [*((name, "alone") for name in MODELS), *CASES])
def test_gives_a_plain_loops_losses_norms_and_weights(results, references, name, layout):
    result, (losses, norms, expected) = results[f"{name}/{layout}"], references[name]
    assert min(norms) > 0.5, "clipping must be at work"
    assert result.series("loss") == pytest.approx(losses, abs=1e-4)
    assert result.series("grad_norm") == pytest.approx(norms, abs=1e-4)
    assert {len(memory) for memory in result.series("memory")} == {1 if layout == "alone" else 2}

    saved, tokenizer = load_language_model(result.model)
    torch.testing.assert_close(saved.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)
    batch = language_batch(saved, tokenizer, make_rows(VALIDATION_ROWS, seed=1))
    torch.testing.assert_close(saved(**batch).logits, expected(**batch).logits, atol=1e-3, rtol=0)
    validation = result.events("eval")[-1]
    assert validation["rows"] == VALIDATION_ROWS
    assert validation["loss"] == pytest.approx(expected(**batch).loss.item(), abs=1e-4)
