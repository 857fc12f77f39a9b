"""Which commit of a model on the hub a job uses."""

from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

TELLING_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")  # A tokenizer's repository has no config.


def cached_revision(name: str) -> dict[str, str]:
    """The commit from which it has just been loaded, by its name. The cache knows that, so the hub is not asked."""
    if Path(name).exists():
        return {}
    try:
        found = [try_to_load_from_cache(name, file) for file in TELLING_FILES]
    except HFValidationError:
        return {}
    return next(({name: Path(path).parent.name} for path in found if isinstance(path, str)), {})
