"""The experts' grouped products, against peft's own layers over transformers' own forward pass."""

import copy

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Params4bit
from peft import LoraConfig, inject_adapter_in_model
from support.families import auto_class, tiny_config
from torch._dynamo.testing import CompileCounterWithBackend

from workbench.recipe.choices import Choices
from workbench.recipe.runtime import grouped_products, stacked_experts
from workbench.recipe.runtime.experts import unpacked_shapes, use_grouped_experts
from workbench.recipe.runtime.stacked_experts import expert_shapes
from workbench.recipe.runtime.telemetry import flops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, EXPERTS, CHOSEN = 32, 4, 2


@pytest.fixture(autouse=True)
def choices(monkeypatch):
    for module in (grouped_products, flops):
        monkeypatch.setattr(module, "chosen", Choices(experts=True, quantized=True, adapter="lora"))
    monkeypatch.setattr(stacked_experts, "MOST_DEQUANTIZED", 3 * 96 * WIDTH)  # Three experts, and then one.


def twins(family, nf4, dtype=torch.float32, rank=3):
    """Ours and peft's. Where ours is in nf4, peft's has the same rounded weights."""
    torch.manual_seed(0)
    ours = auto_class(family).from_config(tiny_config(family), dtype=dtype).to(DEVICE)
    targets = [(name, weight) for name, layer in ours.named_modules() for weight in expert_shapes(layer)]
    for name, weight in ours.named_parameters():
        if ".experts." in name:
            weight.data.normal_(std=0.2)
    theirs = copy.deepcopy(ours)
    for name, weight in targets * nf4:
        layer = ours.get_submodule(name)
        packed = Params4bit(
            getattr(layer, weight).data, quant_type="nf4", compress_statistics=False, quant_storage=dtype
        )
        setattr(layer, weight, packed.to(DEVICE))
        layer.quant_states = getattr(layer, "quant_states", {}) | {weight: packed.quant_state}
        rounded = getattr(theirs.get_submodule(name), weight).data.view(1, -1)
        rounded.copy_(dequantize_4bit(*quantize_4bit(rounded, quant_type="nf4")))
    for model in (ours, theirs):
        torch.manual_seed(0)
        names = [".".join(target) for target in targets]
        with unpacked_shapes(model):
            inject_adapter_in_model(LoraConfig(r=rank, target_parameters=names, init_lora_weights=False), model)
    use_grouped_experts(ours)
    return ours, theirs


def first_experts(model):
    return next(layer for name, layer in model.named_modules() if name.endswith(".experts"))


def result_and_gradients(experts, tokens, dtype=torch.float32, call=None):
    """No token chooses the second expert."""
    torch.manual_seed(tokens)
    chosen = torch.tensor([0, 2, 3])[torch.rand(tokens, 3).argsort()[:, :CHOSEN]].to(DEVICE)
    hidden, weights = (torch.randn(tokens, n).to(DEVICE, dtype).requires_grad_() for n in (WIDTH, CHOSEN))
    result = (call or experts)(hidden, chosen, weights)
    trained = [weight for weight in experts.parameters() if weight.requires_grad]
    assert len(trained) == 4
    return [result, *torch.autograd.grad(result.square().sum(), [hidden, weights, *trained])]


def assert_close(ours, theirs, dtype=torch.float32):
    for mine, expected in zip(ours, theirs, strict=True):
        assert (mine - expected).norm() <= (1e-5 if dtype == torch.float32 else 0.06) * expected.norm()


@pytest.mark.parametrize(
    ("family", "nf4", "dtype", "rank", "grouped_mm"),
    [
        ("qwen3_moe", False, torch.float32, 3, True),
        ("qwen3_moe", True, torch.bfloat16, 8, True),
        ("qwen3_moe", True, torch.float16, 8, False),
        ("gpt_oss", True, torch.bfloat16, 1, True),
        ("gpt_oss", True, torch.float32, 3, False),
        ("nemotron_h", True, torch.float32, 8, True),
    ],
)
def test_the_result_and_the_gradients_are_pefts(family, nf4, dtype, rank, grouped_mm, monkeypatch):
    if not grouped_mm:  # As on a GPU before Ampere.
        monkeypatch.setattr(grouped_products, "has_grouped_mm", lambda _: False)
    ours, theirs = map(first_experts, twins(family, nf4, dtype, rank))
    for tokens in (1, 37):
        assert_close(result_and_gradients(ours, tokens, dtype), result_and_gradients(theirs, tokens, dtype), dtype)


def test_nothing_of_a_weights_size_is_kept_for_the_backward_pass():
    experts, kept = first_experts(twins("qwen3_moe", nf4=True)[0]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        result_and_gradients(experts, 2)
    own = [*experts.parameters(), *(state.absmax for state in experts.get_base_layer().quant_states.values())]
    assert max(tensor.numel() for tensor in kept if not any(tensor is weight for weight in own)) <= 2 * CHOSEN * 96


@pytest.mark.slow
def test_one_graph_serves_every_block_and_number_of_tokens():
    dtype = torch.bfloat16
    counter = CompileCounterWithBackend("inductor" if DEVICE == "cuda" else "aot_eager")
    compiled = torch.compile(lambda experts, *inputs: experts(*inputs), backend=counter, fullgraph=True)
    for block, tokens in zip(twins("qwen3_moe", True, dtype, 8)[0].model.layers, (19, 6, 300, 41), strict=True):

        def call(*inputs, experts=block.mlp.experts):
            for tensor in inputs:
                torch._dynamo.mark_dynamic(tensor, 0)
            return compiled(experts, *inputs)

        expected = result_and_gradients(block.mlp.experts, tokens, dtype)
        assert_close(result_and_gradients(block.mlp.experts, tokens, dtype, call), expected, dtype)
    assert counter.frame_count == 1


def test_only_the_chosen_experts_and_their_adapters_count_as_flops():
    plain = auto_class("qwen3_moe").from_config(tiny_config("qwen3_moe")).requires_grad_(False)
    adapters = len(plain.model.layers) * CHOSEN * 3 * (WIDTH + 96 + 48 + WIDTH)
    for model in twins("qwen3_moe", nf4=False):
        assert flops.FlopCounter(model).per["input"] == flops.FlopCounter(plain).per["input"] + 6 * adapters
