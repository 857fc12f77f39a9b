"""Model FLOPs, counted from the layers' shapes."""

import re

from torch import nn
from transformers.pytorch_utils import Conv1D

from ...common import HEAD, IGNORE, Batch, Model
from ..layers import find_blocks


class FlopCounter:
    """Counts matrix products on real tokens: no padding, no activation checkpointing, and half of causal attention."""

    def __init__(self, model: Model) -> None:
        config, blocks = model.config, find_blocks(model)
        self.decoders = sum("decoder" in name for name in blocks) if config.is_encoder_decoder else 0
        causal = not self.decoders and any(getattr(module, "is_causal", False) for module in model.modules())
        self.stack = (len(blocks) - self.decoders) / (2 if causal else 1)
        heads = config.num_attention_heads
        self.per_pair = 12 * heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        self.per = {"input": 0.0, "output": 0.0, "row": 0.0}
        for name, module in model.named_modules():
            side = "row" if re.search(HEAD + "|pooler", name + ".") else "input"
            # Cross-attention makes its keys and values from the encoder's tokens.
            if self.decoders and re.search("decoder|lm_head", name):
                side = "input" if re.search(r"(EncDecAttention|encoder_attn)\.[kv]", name) else "output"
            for weight in module.parameters(recurse=False):
                if weight.ndim == 2 and isinstance(module, nn.Linear | Conv1D):
                    size = module.in_features * module.out_features if isinstance(module, nn.Linear) else weight.numel()
                elif weight.ndim == 3 and "experts" in name:
                    size = weight[0].numel() * config.num_experts_per_tok
                else:
                    continue
                self.per[side] += size * (6 if weight.requires_grad else 4)  # A frozen weight needs no gradient.

    def __call__(self, batch: Batch) -> tuple[float, float, float]:
        """A micro-batch's tokens, its tokens with padding, and its FLOPs."""
        inputs = outputs = (batch["attention_mask"].sum(1) * batch["real"]).double()
        tokens, padded = inputs.sum(), batch["input_ids"].numel()
        if self.decoders and batch["labels"].ndim == 2:
            outputs = ((batch["labels"] != IGNORE).sum(1) * batch["real"]).double()
            tokens, padded = tokens + outputs.sum(), padded + batch["labels"].numel()
        pairs = self.stack * inputs**2 + self.decoders * outputs * (outputs / 2 + inputs)
        products = self.per["input"] * inputs + self.per["output"] * outputs + self.per["row"] * batch["real"]
        return tokens.item(), padded, (products + self.per_pair * pairs).sum().item()
