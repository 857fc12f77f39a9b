"""The tokens at which a model stops writing."""

from ..common import Model, Tokenizer
from ..job.config import Config


def require_stop_tokens(cfg: Config, tokenizer: Tokenizer) -> None:
    if unknown := [token for token in cfg.stop_tokens if token not in tokenizer.added_tokens_encoder]:
        raise ValueError(f"This tokenizer has no token {unknown[0]}. Set --stop-tokens to those of its chat template.")


def stop_as_trained(cfg: Config, model: Model, tokenizer: Tokenizer) -> None:
    """A base model's generation config lacks the token that ends a turn in its chat template."""
    own = model.generation_config.eos_token_id
    own = own if isinstance(own, list) else [] if own is None else [own]
    trained = tokenizer.convert_tokens_to_ids(cfg.stop_tokens or [tokenizer.eos_token])
    if not set(trained) <= set(own):
        model.generation_config.eos_token_id = list(dict.fromkeys(trained + own))
