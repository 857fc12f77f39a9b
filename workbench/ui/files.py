"""Writing the user's files without overwriting their changes."""

import itertools
import shlex
from pathlib import Path

from ..errors import UserError
from ..outputs import file_digest
from ..runs.launch.launcher import digest_of
from .wording import short_path


def free_path(wanted: Path) -> Path:
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([wanted], numbered) if not path.exists())


class Exporter:
    """Overwrites a file only if it still holds what this exporter last wrote there."""

    def __init__(self) -> None:
        self.written: dict[str, str] = {}  # The digest of each file.

    def write(self, text: str, name: str) -> tuple[Path, str]:
        """The file, and what to tell the user."""
        content = text.encode()
        try:
            wanted = Path(name.strip() or "train.py").expanduser().absolute()
            wanted = wanted / "train.py" if wanted.is_dir() else wanted
            known = digest_of(text), self.written.get(str(wanted))
            path = wanted if wanted.is_file() and file_digest(wanted) in known else free_path(wanted)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"Cannot write {name}: {getattr(error, 'strerror', error)}. Give another path.") from None
        self.written[str(path)] = digest_of(text)
        kept = f"{short_path(wanted)} already exists with other content, so it was left alone. " * (path != wanted)
        use = f" Run it with `python {shlex.quote(short_path(path))} --out DIR`." * (path.suffix == ".py")
        return path, f"{kept}Wrote {path}.{use}"
