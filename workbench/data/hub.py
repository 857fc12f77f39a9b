"""The subset, split and size of a hub data set, or of a folder laid out like one."""

import re
from functools import lru_cache
from typing import Any

import datasets
import fsspec
import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from ..errors import UserError, gist
from . import limits
from .source import Found, Role

SPLIT_NAMES: dict[Role, tuple[str, ...]] = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test",),
    "inputs": ("test",),
}


@lru_cache(maxsize=32)
def find_data_set(name: str, subset: str | None, split: str | None, role: Role, stamp: str = "") -> Found:
    """A folder comes with a stamp of its files. A data set on the hub is asked about once in a process."""
    revision = None if stamp or huggingface_hub.constants.HF_HUB_OFFLINE else _revision(name)
    try:
        builder = datasets.load_dataset_builder(name, subset)
        splits = [str(key) for key in builder.config.data_files or builder.info.splits or ()]
        huge = _is_huge(builder)
    except Exception as error:  # `datasets` passes on the errors of the hub, of YAML and of every file system.
        reason = str(error).split("Example of usage")[0].strip().replace("\n", " ")
        raise UserError(f"Cannot open the data set {name}: {reason:.600} Write it as name:subset@split.") from error
    split = split or _first_of(SPLIT_NAMES[role], splits)
    if split is None or not {re.sub(r"\[.*", "", part) for part in split.split("+")} <= set(splits):
        raise UserError(f"{name} has no split {split or role!r}. Add one of these after an @: {', '.join(splits)}.")
    beside = _first_of(SPLIT_NAMES["validation"], splits)
    validation = f"{name}{f':{subset}' if subset else ''}@{beside}" if beside and beside not in split else None
    dialect = {"reader": "hub", "subset": subset, "split": split}
    # The script's cache is keyed by the dialect, and would otherwise outlive a new version of the data set.
    return Found(name, dialect | ({"version": revision[:8]} if revision else {}), [], stamp, validation, huge)


def _first_of(names: tuple[str, ...], splits: list[str]) -> str | None:
    return next((name for name in names if name in splits), None)


def _revision(name: str) -> str | None:
    """Asks with a short time limit, so that a wrong name or a missing network is reported at once."""
    try:
        return huggingface_hub.HfApi().dataset_info(name, timeout=10).sha
    except GatedRepoError:
        raise UserError(f"The data set {name} is gated. Accept its terms on the hub and run `hf auth login`.") from None
    except RepositoryNotFoundError:
        raise UserError(
            f"{name}: no such file or folder, and no such data set on the hub. Check the name; "
            "for a private data set, run `hf auth login`."
        ) from None
    except Exception as error:  # The hub's client changes its HTTP library, and so its errors, between versions.
        raise UserError(
            f"{name}: no such file or folder, and the hub did not answer for it ({gist(error).rstrip('.')}). "
            "Check the name and the network, or set HF_HUB_OFFLINE=1 to use a copy in the cache."
        ) from error


def _is_huge(builder: Any) -> bool:
    """All splits count, since `load_dataset` downloads them all."""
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
