"""Resolves a location, as the user typed it, to files or to a Hub dataset."""

import os
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path, PurePosixPath

import fsspec

from ..errors import UserError
from ..recipe.runtime.readers.files import list_files
from ..recipe.runtime.readers.formats import FORMATS, data_suffix, format_of
from ..spec import suggestion
from .facts import NAMES_FILES, sample_files
from .hub import SPLIT_NAMES, find_dataset
from .source import Found, Role

DATASET = re.compile(r"(?P<name>.+?)(:(?P<subset>[\w.=+-]+))?(@(?P<split>[\w.\[\]:%+-]+))?")
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
NOT_DATA = re.compile(r"_.*|(readme|licen[sc]e|notice|citation)(\..*)?|dataset_infos?\.json", re.IGNORECASE)


def locate(location: str | list[str], role: Role) -> Found:
    if isinstance(location, list):
        sides = [locate(side, role) for side in location]
        if any(len(side.files) != 1 for side in sides):
            raise UserError(f"A list of two locations must name two line-aligned text files, but {location} does not.")
        files = [side.files[0] for side in sides]
        dialect = sides[0].dialect | sides[1].dialect
        return Found(
            [str(side.location) for side in sides], dialect, files, sides[0].fingerprint + sides[1].fingerprint
        )
    if location.startswith("sample:"):
        return _locate_sample(location)
    if "://" in location:
        return _locate_url(location, role)
    path = _absolute(location)
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return _locate_folder(path, role)
    if os.path.isfile(path) or re.search(r"[*?[]", location.partition("@")[0]):  # noqa: PTH113
        return _locate_files(path)
    if parts := DATASET.fullmatch(location):
        name, subset, split = parts["name"], parts["subset"], parts["split"]
        if os.path.isdir(_absolute(name)):  # noqa: PTH112
            return _locate_folder(_absolute(name), role, subset, split)
        if _may_be_on_hub(name, has_parts=name != location):
            return find_dataset(name, subset, split, role)
    raise _no_such_file(path, bare=location.isidentifier())


def _locate_sample(location: str) -> Found:
    if location == "sample:pydoc":
        return Found(location, {"reader": "pydoc"})
    files = sample_files()
    if location not in files:
        raise UserError(f"There is no {location}. The samples are sample:pydoc, {', '.join(files)}.")
    return _locate_files(str(files[location]))


def _absolute(location: str) -> str:
    return os.path.abspath(os.path.expanduser(location))  # noqa: PTH100, PTH111 - unlike Path, keeps symlinks and never raises


def _may_be_on_hub(name: str, has_parts: bool) -> bool:
    owner, slash, _ = name.partition("/")
    is_path = format_of(name) is not None or os.path.isdir(owner)  # noqa: PTH112
    return bool(HUB_NAME.fullmatch(name)) and not is_path and (bool(slash) or has_parts)


def _no_such_file(path: str, bare: bool = False) -> UserError:
    try:
        hint = suggestion(Path(path).name, (entry.name for entry in Path(path).parent.iterdir()))
    except (OSError, ValueError):
        hint = ""
    hub = " For a dataset on the Hub, write owner/name." if bare else ""
    return UserError(f"{path}: no such file or folder.{hint or ' Check the path.'}{hub}")


def _locate_url(url: str, role: Role) -> Found:
    try:
        fs, path = fsspec.url_to_fs(url)
        fs.invalidate_cache()
        if url.startswith(("http://", "https://")):
            # Many servers ignore range requests. So text is streamed, and formats that seek are downloaded in full.
            storage: dict[str, object] = (
                {"cache_type": "all"} if format_of(url) in ("parquet", "xlsx") else {"block_size": 0}
            )
            return _locate_files(url, {"storage": storage})
        return _locate_folder(url.rstrip("/"), role) if fs.isdir(path) else _locate_files(url)
    except UserError:
        raise
    except Exception as error:  # The library of each protocol raises its own errors.
        raise UserError(f"Cannot reach {url}: {error}. Check the address, and your access to it.") from error


def _locate_files(location: str, dialect: dict[str, object] | None = None) -> Found:
    files = list_files(location, dialect or {})
    if not files and "://" in location:
        raise UserError(
            f"{location}: no such file, or the server did not answer. Check the address, and your access to it."
        )
    if not files:
        raise _no_such_file(location)
    return Found(location, dialect or {}, [url.removeprefix("file://") for url in files], repr(files))


def _locate_folder(folder: str, role: Role, subset: str | None = None, split: str | None = None) -> Found:
    fs, root = fsspec.url_to_fs(folder)
    files = list_files(folder, {})
    names = [fsspec.core.strip_protocol(url).removeprefix(root) for url in files]
    if "/state.json" in names and "/dataset_info.json" in names:
        return Found(folder, {"reader": "saved"}, fingerprint=repr(files))
    if "://" not in folder and "/README.md" in names and re.search(rb"(?m)^configs:", fs.cat_file(f"{root}/README.md")):
        return find_dataset(folder, subset, split, role, fingerprint=repr(files))
    if subset:
        raise UserError(f"{folder} has no README.md that lists subsets. Remove :{subset} from the location.")
    names = [name for name in names if not NOT_DATA.fullmatch(PurePosixPath(name).name)]
    if any(format_of(name) not in (None, "text") for name in names) or _split_files(names, SPLIT_NAMES["train"]):
        names = [name for name in names if name.lstrip("/") not in NAMES_FILES]
    own = _split_files(names, (split,) if split else SPLIT_NAMES[role])
    others = [name for other in SPLIT_NAMES.values() for name in _split_files(names, other)]
    if not own and (split or others):
        raise UserError(
            f"{folder} has no {split or SPLIT_NAMES[role][0]} files. Give the path of a file in it, or a glob pattern."
        )
    found = _locate_shards(folder, own or names, names, role)
    if own and (left := sorted(filter(format_of, set(names) - {*own, *others}))):
        unread = (
            f"{folder}: {len(left):,} files are not read because they are not named after a split, "
            f"such as {left[0].lstrip('/')}."
        )
        found = replace(found, warnings=[*found.warnings, f"{unread} To read them, use a glob pattern."])
    if own and role == "train" and (validation := _split_files(names, SPLIT_NAMES["validation"])) and validation != own:
        return replace(found, validation=folder)
    return found


def _split_files(names: list[str], words: tuple[str, ...]) -> list[str]:
    for before, word in product((r"[/._-]", r"\d"), words):
        pattern = re.compile(rf"{before}{re.escape(word)}([/._\d-]|$)", re.IGNORECASE)
        if files := [name for name in names if pattern.search(name)]:
            return files
    return []


def _locate_shards(folder: str, names: list[str], all_names: list[str], role: Role) -> Found:
    if state := [name for name in names if name.endswith("/state.json") and name.count("/") == 2]:
        return _locate_folder(folder + state[0].removesuffix("/state.json"), role)
    data = [name for name in names if format_of(name)]
    data = [name for name in data if data_suffix(name).lower() != ".md"] or data
    suffixes = sorted({data_suffix(name) for name in data})
    if not suffixes:
        raise UserError(
            f"{folder} has no file that ends in {', '.join(FORMATS)}. Give the path of a file in it, or a glob pattern."
        )
    if len(suffixes) > 1:
        raise UserError(
            f"{folder} mixes {' and '.join(suffixes)} files. "
            f"Choose one format with a glob pattern, such as {folder}/*{suffixes[0]}."
        )
    left = [name.lstrip("/") for name in sorted(set(names) - set(data))]
    warnings = [f"{folder}: {len(left):,} files of other types are not read, such as {left[0]}."] if left else []
    if len(data) == 1 and len(all_names) > 1:
        return replace(_locate_files(folder + data[0]), warnings=warnings)
    words = [f"*{word}*" for word in SPLIT_NAMES[role]]
    for start in ("*", "/[!_]*", *words, os.path.commonprefix(data).rstrip("0123456789") + "*"):  # noqa: RUF071
        pattern = start + suffixes[0]
        found = _locate_files(folder, {"files": pattern}) if fnmatchcase(data[0], pattern) else None
        if found and len(found.files) == len(data):
            return replace(found, warnings=warnings)
    raise UserError(
        f"{folder} has {suffixes[0]} files that are not part of the data. Select the data with a glob pattern."
    )
