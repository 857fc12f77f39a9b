"""run.json: how a run was launched."""

import socket
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .events import number
from .folder import FORMAT, RECORD, read_json, write_json


@dataclass(frozen=True)
class Record:
    created: float = 0.0
    launched: float = 0.0  # Of the latest launch or resume. An `end` event from before it is history.
    log_offset: int = 0  # Where that launch's output begins.
    command: list[str] = field(default_factory=list)
    folder: str = ""
    working_folder: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # The spec's changed keys. TOML is too slow for a list.
    changes: dict[str, Any] = field(default_factory=dict)  # What resumes have set, over the script's own values.
    sweep: str = ""
    predicted_memory: int | None = None
    host: str = ""
    supervisor: dict[str, float] = field(default_factory=dict)
    slurm_job: int = 0

    @classmethod
    def read(cls, folder: Path) -> "Record":
        """Whatever is missing or damaged takes its default."""
        content = read_json(folder / RECORD)
        return cls(**{key: value for key, value in content.items() if _is_sound(key, value)})

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, {"format": FORMAT, **asdict(self)})

    def is_original(self, folder: Path) -> bool:
        """False for a copy, such as the one in `sync_path`, whose processes belong to another folder."""
        return self.folder in ("", str(folder))

    def is_supervised_here(self, folder: Path) -> bool:
        return self.host == socket.gethostname() and not self.slurm_job and self.is_original(folder)


_KINDS = {key: type(value) for key, value in asdict(Record()).items()}


def _is_sound(key: str, value: Any) -> bool:
    if key in ("created", "launched", "predicted_memory"):
        return number(value) is not None
    return type(value) is _KINDS.get(key) and (not isinstance(value, int) or 0 <= value < 2**62)
