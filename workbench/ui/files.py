"""The user's files: completing a path as it is typed, and exporting without overwriting their changes."""

import contextlib
import itertools
import os
from pathlib import Path

from ..errors import UserError
from .wording import short_path

COMPLETIONS = 40


def completions(typed: str) -> list[str]:
    folder, slash, start = typed.rpartition("/")
    found = []
    with (
        contextlib.suppress(OSError, ValueError, RuntimeError),
        os.scandir(Path(folder + slash).expanduser()) as entries,
    ):
        for entry in itertools.islice(entries, 5000):  # A folder of a million files must not stall the form.
            if entry.name.startswith(start) and (start or not entry.name.startswith(".")):
                found.append(f"{folder}{slash}{entry.name}{'/' * entry.is_dir()}")
    return sorted(found)[:COMPLETIONS]


def free_path(wanted: Path) -> Path:
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([wanted], numbered) if not path.exists())


class Exporter:
    """Overwrites a file only if it still holds what this exporter last wrote there."""

    def __init__(self) -> None:
        self._written: dict[Path, bytes] = {}

    def write(self, text: str, name: str, default: str = "train.py") -> str:
        content = text.encode()
        try:
            wanted = Path(name.strip() or default).expanduser().absolute()
            wanted = wanted / default if wanted.is_dir() else wanted
            is_ours = wanted.is_file() and wanted.read_bytes() in (content, self._written.get(wanted))
            path = wanted if is_ours else free_path(wanted)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"Cannot write {name}: {getattr(error, 'strerror', error)}. Give another path.") from None
        self._written[path] = content
        kept = f"{wanted.name} already exists with other content, so it was left alone. " * (path != wanted)
        use = f" Run it with: python {short_path(path)} --out DIR" * (path.suffix == ".py")
        return f"{kept}Wrote {short_path(path)}.{use}"
