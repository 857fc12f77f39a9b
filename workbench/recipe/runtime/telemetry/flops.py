"""Model FLOPs, counted from the layers' shapes."""

import re
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ...choices import chosen
from ...common import HEAD, IGNORE, TOWER, Batch, Model
from ..layers import attends, find_blocks

# The names under which configs say how many experts each token goes to.
EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


def size_in(config: Any, *names: str) -> int:
    """The first of these sizes that the config has, or else 0. Of a size that differs by layer, the largest."""
    size = next(filter(None, map(config.to_dict().get, (config.attribute_map.get(name, name) for name in names))), 0)
    return max(size) if isinstance(size, list | tuple) else size


class FlopCounter:
    """Counts matrix products on real tokens: no padding, no activation checkpointing, and half of causal attention."""

    def __init__(self, model: Model) -> None:
        config = model.config.get_text_config()
        blocks = {name: block for name, block in find_blocks(model).items() if attends(block)}
        self.decoders = sum("decoder" in name for name in blocks) if model.config.is_encoder_decoder else 0
        inside = [module for block in blocks.values() for module in block.modules()]
        causal = not self.decoders and any(getattr(module, "is_causal", False) for module in inside)
        self.stack = (len(blocks) - self.decoders) / (2 if causal else 1)
        self.per_pair = 12 * (
            size_in(config, "num_attention_heads") * size_in(config, "head_dim") or config.hidden_size
        )
        experts = size_in(config, *EXPERTS_PER_TOKEN) or 1
        self.per = {"input": 0.0, "output": 0.0, "row": 0.0}
        for name, module in model.named_modules():
            if re.search(TOWER, name):  # Text never passes through these.
                continue
            side = "row" if re.search(HEAD + "|pooler", name + ".") else "input"
            # Cross-attention makes its keys and values from the encoder's tokens.
            if self.decoders and re.search("decoder|lm_head", name):
                side = "input" if re.search(r"(EncDecAttention|encoder_attn|cross_attn)\.[kv]", name) else "output"
            for weight in module.parameters(recurse=False):
                if weight.ndim == 2 and isinstance(module, nn.Linear | Conv1D):
                    size = module.in_features * module.out_features if isinstance(module, nn.Linear) else weight.numel()
                    if chosen.experts and ".lora_" in name:  # One layer holds every expert's matrix.
                        stacked = getattr(model.get_submodule(name.partition(".lora_")[0]), "num_experts", 0)
                        size = size // stacked * experts if stacked else size
                elif weight.ndim == 3 and "experts" in name:
                    size = weight[0].numel() * experts
                else:
                    continue
                self.per[side] += size * (6 if weight.requires_grad else 4)  # A frozen weight needs no gradient.

    def __call__(self, batch: Batch) -> tuple[float, float, float]:
        """A micro-batch's tokens, its tokens with padding, and its FLOPs."""
        if chosen.pairs:
            batch = batch | {"real": batch["real"].repeat_interleave(2)}
        inputs = outputs = (batch["attention_mask"].sum(1) * batch["real"]).double()
        tokens, padded = inputs.sum(), batch["input_ids"].numel()
        if self.decoders and batch["labels"].ndim == 2 and not batch["labels"].is_floating_point():
            outputs = ((batch["labels"] != IGNORE).sum(1) * batch["real"]).double()
            tokens, padded = tokens + outputs.sum(), padded + batch["labels"].numel()
        pairs = self.stack * inputs**2 + self.decoders * outputs * (outputs / 2 + inputs)
        products = self.per["input"] * inputs + self.per["output"] * outputs + self.per["row"] * batch["real"]
        return tokens.item(), padded, (products + self.per_pair * pairs).sum().item()
