"""Optional: T5's position bias, laid out for fused attention."""

from ..kinds import Model


def lay_out_position_bias(model: Model) -> None:
    """It comes with the heads innermost, which fused kernels refuse. Attention would then hold all scores in fp32."""
    for name, module in model.named_modules():
        if name.endswith(".relative_attention_bias"):
            module.register_forward_hook(lambda _, __, bias: bias.permute(2, 0, 1).contiguous().permute(1, 2, 0))
        elif hasattr(module, "has_relative_attention_bias"):
            module.gradient_checkpointing = False  # Here it only makes cross-attention's zero bias want a gradient.
