"""The compiled update of large weights, against torch's own AdamW."""

import pytest
import torch

from workbench.recipe.runtime.compiling import compile_failures
from workbench.recipe.runtime.strategies.large_update import LARGE, update_large_weights
from workbench.recipe.runtime.strategies.optimizers import clip_in_kernel, total_norm

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SETTINGS = {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.95), "eps": 1e-6}
SCALE = 8


def test_clips_unscales_and_skips_an_overflow_as_a_plain_loop_does():
    torch.manual_seed(0)
    masters = {"a": torch.randn(LARGE // 8, 8, device=DEVICE), "b": torch.randn(LARGE + 64, device=DEVICE)}
    weights = {name: master.bfloat16().requires_grad_() for name, master in masters.items()}
    expected = [master.clone() for master in masters.values()]
    ours = torch.optim.AdamW([{"params": list(masters.values()), "names": list(masters)}], **SETTINGS, fused=True)
    theirs = torch.optim.AdamW(expected, **SETTINGS)
    for size in (torch.inf, 1, 1e-4, torch.nan, 3):
        for weight, plain in zip(weights.values(), expected, strict=True):
            weight.grad = torch.randn_like(weight) * size
            plain.grad = weight.grad.float() / SCALE
        norm = total_norm([weight.grad for weight in weights.values()]) / SCALE
        clip_in_kernel(ours, norm, 0.5, SCALE)
        update_large_weights(ours, weights)
        if torch.nn.utils.clip_grad_norm_(expected, 0.5).isfinite():
            theirs.step()
        else:
            assert not norm.isfinite()
    assert not compile_failures
    for (name, master), plain in zip(masters.items(), expected, strict=True):
        torch.testing.assert_close(master, plain, atol=1e-5, rtol=0)
        torch.testing.assert_close(ours.state[master], theirs.state[plain], atol=1e-7, rtol=1e-3, check_device=False)
        assert weights[name].grad is None
        assert weights[name].equal(master.bfloat16())
