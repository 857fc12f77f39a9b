"""Predicted memory against published figures, an H100's measurements and a real pass."""

import gc
import json
import runpy
import sys
import weakref
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from support.families import save_family
from support.jobs import EVERYTHING
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from workbench import Spec, plan
from workbench.memory.device import device_memory
from workbench.planning.probe.lookup import look_up

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import memory as benchmark
import memory_setups

GB = 1e9
PAPERS_GPT2 = Spec(
    model="gpt2", init="random", tokenizer="bytes", max_length=1024, gpu="V100-32GB", precision="fp16", offload="none",
    compile=False, activation_checkpointing=True,
)  # fmt: skip
# Table 1 of Rajbhandari et al., arXiv 1910.02054: GB a device for 7.5 B parameters.
TABLE_1 = {
    "zero1": {1: 120, 4: 52.5, 16: 35.6, 64: 31.4, 256: 30.4, 1024: 30.1},
    "zero2": {1: 120, 4: 41.3, 16: 21.6, 64: 16.6, 256: 15.4, 1024: 15.1},
    "zero3": {1: 120, 4: 30, 16: 7.5, 64: 1.88, 256: 0.47, 1024: 0.12},
}


def test_the_zero_papers_table():
    model = PAPERS_GPT2.replace(model_overrides={"n_layer": 36, "n_embd": 4096, "n_head": 32}, must_fit=False)
    for strategy, row in TABLE_1.items():
        for count, expected in row.items():
            spec = model.replace(strategy=strategy, devices=min(count, 4), nodes=-(-count // 4), batch_size=1024)
            memory = plan(spec).memory
            states = (memory["weights"] + memory["gradients"] + memory["optimizer"]) / GB
            assert states == pytest.approx(expected, rel=0.02, abs=0.005), (strategy, count)  # It gives two decimals.


@pytest.mark.parametrize(
    ("layers", "width", "heads", "rows"),
    [(34, 1920, 16, 24), (64, 2304, 24, 16), (52, 3072, 24, 12), (72, 3072, 24, 8), (62, 4096, 32, 2)],
)
def test_the_zero_papers_gpt2_shapes_fit_128_v100(layers, width, heads, rows):
    shape = {"n_layer": layers, "n_embd": width, "n_head": heads}
    cluster = {"strategy": "zero2", "nodes": 8, "devices": 16, "batch_size": 128 * rows, "micro_batch_size": rows}
    planned = plan(PAPERS_GPT2.replace(model_overrides=shape, compile="auto", must_fit=False, **cluster))
    assert planned.memory["peak"] < 28 * 2**30
    assert planned.fits == (width < 4096), "docs/planning.md explains the largest"


@pytest.mark.parametrize(
    ("model", "whole", "encoder"),
    [
        ("google/flan-t5-xl", 2_849_757_184, 1_223_527_424),
        ("google/mt5-large", 1_229_581_312, 564_446_720),
        ("google/mt5-xl", 3_742_619_648, 1_669_958_656),
        ("google-t5/t5-11b", 11_307_321_344, None),
        ("facebook/m2m100_418M", 483_905_536, None),
        ("openai-community/gpt2-xl", 1_557_611_200, None),
        ("meta-llama/Llama-3.2-1B", 1_235_814_400, None),
        ("meta-llama/Meta-Llama-3-8B", 8_030_261_248, None),
        ("Qwen/Qwen2.5-7B-Instruct", 7_615_616_512, None),
    ],
)
def test_the_shipped_shapes_have_the_published_counts(rows_file, model, whole, encoder):
    spec = Spec(model=model, tokenizer="bytes", train=rows_file(24), text="text", target="answer")
    assert look_up(spec).model.parameters == whole
    if encoder:
        facts = look_up(spec.replace(target="label")).model
        assert facts.parameters == encoder + 3 * (facts.width + 1)


@pytest.mark.parametrize(
    "name",
    [
        "GPT-2 XL | ddp | 16 × 1024 × 2 | compile",
        "GPT-2 | ddp | 2 × 1024 × 2 | fp32",
        "GPT-2 medium | fsdp | 1 × 512 × 1 | 2 ranks",
        "GPT-2 medium | fsdp/all | 4 × 1024 × 2 | checkpointing",
        "GPT-2 medium | zero1 | 1 × 1024 × 2 | fp16",
        "GPT-2 medium | zero1 | 1 × 512 × 2 | 2 ranks",
        "GPT-2 medium | zero2 | 1 × 512 × 1 | 2 ranks",
        "GPT-2 medium | zero3 | 1 × 512 × 1 | 2 ranks",
        "BERT large | zero2 | 4 × 256 × 2 | classifier, fp32",
        "Flan-T5 base | zero3/optimizer | 4 × 256 × 2 | ",
        "mT5 small | zero3/all | 1 × 512 × 2 | checkpointing",
        "Phi-3, 8 layers | zero2 | 16 × 768 × 2 | answers",
        "Llama 3.2 1B | zero3/all | 1 × 1024 × 1 | lora, checkpointing",
        "Flan-T5 base | ddp | 64 × 128 × 1 | classifier, packed, compile",
        "SmolLM2 360M | zero2 | 1 × 1024 × 2 | ",
        "SmolLM2 360M | zero3 | 2 × 1024 × 2 | ",
    ],
)
def test_stays_true_to_what_an_h100_measured(name, tmp_path):
    memory_setups.write_data(tmp_path)
    memory_setups.save_llama(tmp_path, with_weights=False)
    (row,) = (row for rows in memory_setups.TABLES.values() for row in rows if memory_setups.name_of(row) == name)
    measured = json.loads(benchmark.MEASURED.read_text())[name]
    predicted = benchmark.predict(row, tmp_path)
    assert predicted["allocated"] == pytest.approx(measured["allocated"], rel=0.03)
    assert predicted["held"] >= measured.get("held", 0)
    if "/all" in name or "/optimizer" in name:
        assert predicted["host"] == pytest.approx(measured["host"], rel=0.15)


class LiveBytes(TorchDispatchMode):
    def __init__(self, ignored):
        super().__init__()
        self.known, self.live, self.peak = {id(tensor.untyped_storage()) for tensor in ignored}, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self.known:
                self.known.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self.free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def free(self, key, size):
        self.known.discard(key)
        self.live -= size


T5 = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 6, "num_decoder_layers": 5, "num_heads": 4}
BLOCKS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 7, "num_attention_heads": 4}


SHAPES = {
    "t5": T5 | {"decoder_start_token_id": 0},
    "electra": BLOCKS,
    "mixtral": BLOCKS | {"num_key_value_heads": 2, "num_hidden_layers": 8},
    "llama": BLOCKS | {"intermediate_size": 512},
}


@pytest.mark.parametrize(
    ("model", "checkpointing"), [*product(["t5", "electra", "mixtral"], [False, "50%", True]), ("llama", "offload")]
)
def test_a_trace_of_three_blocks_gives_the_whole_models_activations(model, checkpointing, rows_file, tmp_path):
    """The real pass is the script's, with another batch shape and all the blocks. A decoder's rows are packed."""
    spec = Spec(
        model=model, model_overrides=SHAPES[model] | {"vocab_size": 512}, init="random", tokenizer="bytes",
        train=rows_file(24), text="text", target={"t5": "answer", "electra": "label"}.get(model, ""),
        activation_checkpointing=checkpointing, strategy="ddp", slurm=True,
    )  # fmt: skip
    planned = plan(spec)
    if planned.fit.capacity:
        pytest.skip("the real pass is a CPU's")
    setup, lengths = planned.fit.setup, torch.tensor([[20], [44], [96], [96]])
    shape = replace(setup.shape, rows=4, length=96, target_length=64 * (model == "t5"))
    setup = replace(setup, shape=shape, tokens_per_row=64 * planned.spec.packing)

    (tmp_path / "train.py").write_text(planned.script)
    code = SimpleNamespace(**runpy.run_path(str(tmp_path / "train.py")))
    run = code.Evaluator(code.Config(), None)
    real = run.model = code.build_model(run.cfg).train()
    if planned.spec.packing:
        run._packs = True
        code.use_packed_attention(real)
    if checkpointing == "offload":
        code.slice_mlps(real)
    if checkpointing:
        code.checkpoint_activations(real, setup.checkpointed_share)
    for weight in real.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    ids, mask = torch.randint(3, 512, (4, 96)), (torch.arange(96) < lengths).long()
    labels = {"t5": ids[:, :64].clone(), "electra": torch.zeros(4, dtype=torch.long)}
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels.get(model, ids.masked_fill(mask == 0, -100))}
    gc.collect()
    with LiveBytes([*real.parameters(), *real.buffers()]) as counter:
        code.row_losses(run, batch).sum().backward()
    assert device_memory(planned.estimator.profile, setup).activations == pytest.approx(counter.peak, rel=0.05)


def test_a_model_that_cannot_be_traced_gets_a_rule_of_thumb_and_says_so(rows_file):
    shape = BLOCKS | {"attention_window": 256, "vocab_size": 512}
    spec = Spec(model="longformer", model_overrides=shape, init="random", tokenizer="bytes", train=rows_file(24))
    planned = plan(spec.replace(text="text", target="label"))
    assert any("rule of thumb" in problem.message for problem in planned.problems)
    assert planned.script and planned.memory["activations"] > 0


def test_the_longest_row_of_any_split_sets_the_largest_micro_batch(tiny, rows_file, tmp_path):
    (tmp_path / "long.jsonl").write_text(json.dumps({"text": "x" * 199, "label": "no"}))
    spec = Spec(model=tiny["bert"], train=rows_file(24), text="text", target="label")
    assert plan(spec).fit.setup.shape.length < 70
    assert plan(spec.replace(validation="long.jsonl")).fit.setup.shape.length == 200
    assert plan(spec.replace(gpu="T4", compile=False)).fit.setup.shape.length == 512, "the data may be only a sample"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mamba2", "qwen3_next", *["mamba"] * EVERYTHING])
def test_a_recurrent_models_activations_grow_with_the_length(family, rows_file, tmp_path):
    spec = Spec(
        model=save_family(tmp_path / family, family), tokenizer="bytes", train=rows_file(24), text="text", target="",
        activation_checkpointing=False, strategy="ddp", slurm=True,
    )  # fmt: skip
    planned = plan(spec)
    if planned.fit.capacity:
        pytest.skip("the real pass is a CPU's")
    setup = replace(planned.fit.setup, shape=replace(planned.fit.setup.shape, rows=2, length=160))
    real, ids = tf.AutoModelForCausalLM.from_pretrained(spec.model).train(), torch.randint(3, 384, (2, 160))
    for weight in real.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    gc.collect()
    with LiveBytes([*real.parameters(), *real.buffers()]) as counter:
        real(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    assert device_memory(planned.estimator.profile, setup).activations == pytest.approx(counter.peak, rel=0.2)
    assert plan(spec.replace(gpu="H100")).spec.compile is False
