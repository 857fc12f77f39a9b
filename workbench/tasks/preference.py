"""Direct preference optimization (DPO) of a decoder, on pairs of a better and a worse answer."""

from dataclasses import replace

from . import causal_lm

TASK = replace(
    causal_lm.TASK,
    title="Preference (DPO)",
    product="a language model on preferences",
    layouts=("documents", "answers", "chat"),
    takes_pairs=True,
    default_for=None,
    learning_rates=(1e-6, 1e-5),  # Higher ones soon make both answers unlikely.
    traced_as="causal_lm",
    metrics={"reward_accuracy": True, "reward_margin": True},
)
