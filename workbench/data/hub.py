"""Finds the subset, split and size of a Hugging Face Hub dataset, or of a local folder with the same layout."""

import re
from functools import lru_cache
from typing import Any

import datasets
import fsspec
import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from ..errors import UserError, hub_gist
from . import limits
from .source import Found, Role

SPLIT_NAMES: dict[Role, tuple[str, ...]] = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test",),
    "inputs": ("test",),
}


@lru_cache(maxsize=32)
def find_dataset(name: str, subset: str | None, split: str | None, role: Role, fingerprint: str = "") -> Found:
    """A local folder is looked up again when its `fingerprint` changes, and a Hub dataset once per process."""
    revision = None if fingerprint or huggingface_hub.constants.HF_HUB_OFFLINE else _revision(name)
    try:
        builder = datasets.load_dataset_builder(name, subset, revision=revision)
        splits = [str(key) for key in builder.config.data_files or builder.info.splits or ()]
        is_streamed = _needs_streaming(builder)
    except Exception as error:  # `datasets` lets through errors from the Hub, from YAML and from every file system.
        reason = str(error).split("Example of usage")[0].strip().replace("\n", " ")
        raise UserError(f"Cannot open the dataset {name}: {reason:.600} Write it as name:subset@split.") from error
    split = split or _first_of(SPLIT_NAMES[role], splits)
    if split is None or not {re.sub(r"\[.*", "", part) for part in split.split("+")} <= set(splits):
        raise UserError(
            f"{name} has no split {split or role!r}. Add @ and one of these splits to its name: {', '.join(splits)}."
        )
    sibling = _first_of(SPLIT_NAMES["validation"], splits)
    validation = f"{name}{f':{subset}' if subset else ''}@{sibling}" if sibling and sibling not in split else None
    dialect: dict[str, Any] = {"reader": "hub", "subset": subset, "split": split}
    if not fingerprint and re.fullmatch(r"[0-9a-f]{40}", commit := revision or str(builder.hash)):
        dialect["revisions"] = {name: commit}  # In offline mode, it is the commit of the cached copy.
    return Found(name, dialect, [], fingerprint, validation, is_streamed)


def _first_of(names: tuple[str, ...], splits: list[str]) -> str | None:
    return next((name for name in names if name in splits), None)


def _revision(name: str) -> str | None:
    """Ask the Hub with a short timeout, so that a wrong name or a missing network is reported quickly."""
    try:
        return huggingface_hub.HfApi().dataset_info(name, timeout=10).sha
    except GatedRepoError:
        raise UserError(f"The dataset {name} is gated. Accept its terms on the Hub and run `hf auth login`.") from None
    except RepositoryNotFoundError:
        raise UserError(
            f"{name}: no such file or folder, and no such dataset on the Hub. Check the name. "
            "If the dataset is private, run `hf auth login`."
        ) from None
    except Exception as error:  # Versions of huggingface_hub use different HTTP libraries, with different errors.
        raise UserError(
            f"{name}: no such file or folder, and it cannot be looked up as a dataset: {hub_gist(error)}. "
            "Check the name and the network, or set HF_HUB_OFFLINE=1 to use a cached copy."
        ) from error


def _needs_streaming(builder: Any) -> bool:
    """The size of all the splits counts, because `load_dataset` downloads all of them."""
    if builder.info.download_size:
        return bool(builder.info.download_size > limits.STREAM_BYTES)
    size = 0
    for files in (builder.config.data_files or {}).values():
        for url in files:
            fs, path = fsspec.url_to_fs(url)
            size += fs.size(path)
            if size > limits.STREAM_BYTES:
                return True
    return False
