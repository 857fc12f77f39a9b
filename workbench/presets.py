"""Jobs to start from."""

from .spec import Spec

# The first screen's job: it needs neither a GPU nor a download, and its loss falls within a minute on two cores.
STARTER = Spec(
    model="gpt2",
    init="random",
    model_overrides={"n_layer": 2, "n_embd": 128, "n_head": 4, "n_positions": 128, "vocab_size": 384},
    tokenizer="bytes",
    train="sample:pydoc",
    max_length=128,
    dropout=0.0,
    learning_rate=2e-3,
    max_steps=500,
    eval_every=100,
)
