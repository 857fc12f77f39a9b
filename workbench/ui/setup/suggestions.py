"""What the form's boxes offer: files, samples, and models with their sizes.

Each source gives its quick suggestions first, and then all of them again with the slow ones.
"""

import contextlib
import itertools
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...data.facts import sample_files
from ...errors import hub_gist
from ...presets import MODEL_SIZES
from ..wording import count, file_size

Item = dict[str, Any]
Found = Iterator[dict[str, Any]]
FILES_SHOWN, HUB_MODELS_SHOWN = 200, 8
ENTRIES_READ = 5000  # A folder of a million files must not stall the form.
CACHE_SECONDS = 30


def paths(typed: str) -> Found:
    yield {"items": _files(typed)}


def datasets(typed: str) -> Found:
    names = [name for name in ["sample:pydoc", *sample_files()] if typed.lower() in name]
    yield {"items": _files(typed) + [{"group": "Samples", "value": name} for name in names]}


def models(typed: str) -> Found:
    def matching(group: str, sizes: dict[str, str]) -> list[Item]:
        words = typed.lower().split()
        names = [name for name in sizes if all(word in name.lower() for word in words)]
        return [{"group": group, "value": name, "detail": sizes[name]} for name in names]

    folders = _model_folders(typed)
    if typed.startswith(("/", ".", "~")) or (folders and "/" in typed):
        yield {"items": folders}
        return
    presets = {name: f"{count(size)} parameters" for name, size in MODEL_SIZES.items()}
    yield {"items": matching("Used by the presets", presets) + folders, "more": "Looking for more…"}
    cached = _cached_models(int(time.monotonic() // CACHE_SECONDS))
    presets = {name: size for name, size in presets.items() if name not in cached}
    items = matching("Downloaded", cached) + matching("Used by the presets", presets) + folders
    if not re.fullmatch(r"[\w. -]{3,}(/[\w.-]*)?", typed, re.ASCII):
        yield {"items": items, "more": "Type three letters to search the hub."}
        return
    yield {"items": items, "more": "Asking the hub…"}
    try:
        on_hub = _hub_models(typed)
    except Exception as error:  # Versions of huggingface_hub use different HTTP libraries, with different errors.
        yield {"items": items, "more": f"The hub was not searched: {hub_gist(error)}."}
    else:
        yield {"items": items + [it for it in on_hub if all(it["value"] != known["value"] for known in items)]}


SOURCES: dict[str, Callable[[str], Found]] = {"path": paths, "data": datasets, "model": models}


def _files(typed: str) -> list[Item]:
    folder, slash, start = typed.rpartition("/")
    prefix = folder + slash
    found: list[Item] = []
    with contextlib.suppress(OSError, ValueError, RuntimeError), os.scandir(Path(prefix).expanduser()) as entries:
        for entry in itertools.islice(entries, ENTRIES_READ):
            if start.lower() in entry.name.lower() and (start.startswith(".") or not entry.name.startswith(".")):
                with contextlib.suppress(OSError, UnicodeError):  # A broken link has no size.
                    name = entry.name + "/" * entry.is_dir()
                    name.encode()  # A name that is not UTF-8 cannot be sent to the browser.
                    detail = "" if entry.is_dir() else file_size(entry.stat().st_size)
                    found.append({"value": prefix + name, "label": name, "detail": detail, "opens": entry.is_dir()})
        found.sort(key=lambda item: (item["opens"], item["label"].lower()))
        if not start:
            parent = os.path.normpath(f"{prefix}..").removesuffix("/") + "/"
            here: list[Item] = [{"value": prefix, "label": "Use this folder"}] * bool(prefix)
            found[:0] = [*here, {"value": parent.removeprefix("./"), "label": "../", "opens": True}]
    return [{"group": f"In {prefix or 'this folder'}", **item} for item in found[:FILES_SHOWN]]


def _model_folders(typed: str) -> list[Item]:
    """A model's own folder is picked, and any other is opened."""
    items = []
    for item in _files(typed):
        folder = Path(os.path.expanduser(item["value"]))  # noqa: PTH111 - it never raises
        is_model = any(os.path.isfile(folder / name) for name in ("config.json", "adapter_config.json"))  # noqa: PTH113
        if is_model:
            items.append(item | {"opens": False, "detail": _size_of(folder)})
        elif item.get("opens"):
            items.append(item)
    return items


def _size_of(folder: Path) -> str:
    """Empty for a folder with no weights. A safetensors file begins with the length of a table of its shapes."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        parameters = 0
        for weights in folder.glob("*model*.safetensors"):
            with weights.open("rb") as file:
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 2**27)))
            parameters += sum(math.prod(entry["shape"]) for name, entry in header.items() if name != "__metadata__")
        if parameters:
            return f"{count(parameters)} parameters"
        if size := sum(weights.stat().st_size for weights in folder.glob("pytorch_model*.bin")):
            return f"{file_size(size)} on disk"
    return ""


@lru_cache(maxsize=1)
def _cached_models(_period: int) -> dict[str, str]:
    # Imported here, because the library reads HF_HOME on import, and a cell may still set that.
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        repositories = [it for it in scan_cache_dir().repos if it.repo_type == "model"]
    except (CacheNotFound, OSError, ValueError):
        return {}
    sizes = {
        repository.repo_id: next(filter(None, (_size_of(it.snapshot_path) for it in repository.revisions)), "")
        for repository in repositories
    }
    return {name: sizes[name] for name in sorted(sizes, key=str.lower) if sizes[name]}


@lru_cache(maxsize=64)
def _hub_models(typed: str) -> list[Item]:
    from huggingface_hub import HfApi

    found = HfApi().list_models(
        search=typed, filter="transformers", sort="downloads", limit=HUB_MODELS_SHOWN, expand=["safetensors"]
    )
    return [
        {
            "group": "On the hub",
            "value": it.id,
            "detail": it.safetensors and f"{count(it.safetensors.total)} parameters",
        }
        for it in found
    ]
