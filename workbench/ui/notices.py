"""What came of the user's actions. Each notice has a place beside the control that caused it."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from .messages import in_parts

# Where each action's failure is told. The others are told at the top.
PLACES = {
    **dict.fromkeys(["launch", "export"], "actions"),
    **dict.fromkeys(["save_spec", "load_spec"], "settings"),
    "fastest": "fit",
    "upload": "train",
    "discard_edits": "script",
    **dict.fromkeys(["stop", "save", "report", "resume", "fix"], "monitor"),
    "profile": "pace",
    **dict.fromkeys(["export_runs", "delete", "to_form", "open"], "runs"),
    **dict.fromkeys(["sweep", "stop_sweep", "resume_sweep"], "sweep"),
    "export_cluster": "cluster",
}
TOP = "top"


@dataclass(frozen=True)
class Notice:
    severity: Literal["error", "warning", "note", "success"]
    message: str
    holds: Callable[[], bool] | None = None  # Whether its subject is still there. If unset, its place decides.
    files: Iterable[str] = ()
    changes: list[dict[str, str]] = field(default_factory=list)  # Settings, each with its old and its new value.
    folded: bool = False  # Whether the changes are folded away.
    buttons: dict[str, Callable[[], None]] = field(default_factory=dict)
    commands: str = ""


class Notices:
    """`subject` gives what the notices of a place are about, such as the form's settings or the monitor's run."""

    def __init__(
        self, lock: threading.RLock, draw: Callable[[dict[str, Any]], None], subject: Callable[[str], object]
    ) -> None:
        self._lock, self._draw, self._subject = lock, draw, subject
        self._shown: dict[str, tuple[Notice, object, dict[str, Any]]] = {}

    def show(self, place: str, notice: Notice) -> None:
        headline, _, rest = notice.message.partition("\n") if notice.changes else (notice.message, "", "")
        view = {
            "severity": notice.severity,
            # A sweep's keys are typed as a spec spells them.
            "parts": in_parts(headline, notice.files, with_labels=place != "sweep"),
            "changes": notice.changes,
            "remarks": in_parts(rest, notice.files),  # They follow the changes, which matter more.
            "folded": notice.folded,
            "buttons": list(notice.buttons),
            "commands": notice.commands,
        }
        with self._lock:
            self._shown[place] = notice, self._subject(place), view
            self._redraw()

    def failure_at(self, place: str) -> Callable[[str], None]:
        return lambda message: self.show(place, Notice("error", message))

    def clear(self, place: str) -> Notice | None:
        with self._lock:
            notice, *_ = self._shown.pop(place, [None])
            self._redraw()
        return notice

    def press(self, place: str, button: str) -> None:
        """The notice may have gone while the click was on its way."""
        if (notice := self.clear(place)) and button in notice.buttons:
            notice.buttons[button]()

    def drop_outdated(self) -> None:
        with self._lock:
            for place, (notice, subject, _) in list(self._shown.items()):
                if not (notice.holds() if notice.holds else subject == self._subject(place)):
                    self.clear(place)

    def _redraw(self) -> None:
        self._draw({place: view for place, (_, _, view) in self._shown.items()})
