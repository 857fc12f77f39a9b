"""What every widget here has: its line to the browser, its notices, and what it needs to outlive a kernel."""

import threading
import uuid
from functools import partial
from typing import Any

import anywidget
import traitlets

from . import assets
from .background import explain
from .cells import tie_to_cell
from .notices import PLACES, TOP, Notices


class BaseWidget(anywidget.AnyWidget):
    """The browser never sets a trait. It sends `{action: name, ...}`, which calls the method `_on_<name>`.

    Each message has a ticket, which goes back once it is handled. Until then the browser knows that it is waiting.
    """

    _comm_id = traitlets.Unicode().tag(sync=True)  # anywidget does not tell a view which model is its own.
    _notices = traitlets.Dict().tag(sync=True)
    _memento = traitlets.Dict().tag(sync=True)  # The browser stores it, and reviving.py makes the widget again from it.

    def __init__(self) -> None:
        # Cells, messages from the browser and finished work each arrive on a different thread.
        self._lock = threading.RLock()
        self._views = 0
        self._abandoned = False  # Its last view is gone, as when its notebook is closed.
        self._board = Notices(self._lock, partial(setattr, self, "_notices"), self._subject_of)
        self._comm_id = self._comm_id or uuid.uuid4().hex
        with self._lock:
            self._prepare()
            super().__init__(model_id=self._comm_id)  # From here on a browser may fetch the state and draw it.
        self.on_msg(self._dispatch)
        tie_to_cell(self)

    def _prepare(self) -> None:
        """Each subclass sets up its own state here."""

    def _subject_of(self, place: str) -> object:
        """What the notices at that place are about. They go when it changes."""
        return None

    def _repr_mimebundle_(self, **options: Any) -> Any:
        tie_to_cell(self)
        return super()._repr_mimebundle_(**options)

    def _dispatch(self, _: object, message: dict[str, Any], buffers: list[memoryview] | None) -> None:
        arguments: dict[str, Any] = dict(message) | ({"content": buffers[0]} if buffers else {})
        action, ticket, succeeded = arguments.pop("action"), arguments.pop("ticket", None), True
        place = PLACES.get(action) or arguments.get("place") or TOP
        if action in PLACES:
            self._board.clear(place)
        try:
            getattr(self, f"_on_{action}")(**arguments)
        except Exception as error:  # ipywidgets would send it to a log that nobody has open.
            self._board.failure_at(place)(explain(error))
            succeeded = False
        self._board.drop_outdated()
        if ticket:
            self.send({"kind": "handled", "ticket": ticket, "succeeded": succeeded})

    def _show_error(self, message: str) -> None:
        self._board.failure_at(TOP)(message)

    def _remember(self, **state: Any) -> None:
        with self._lock:
            self._memento = self._memento | state

    def _on_ping(self) -> None:
        """Only its ticket matters."""

    def _on_dismiss(self, place: str) -> None:
        self._board.clear(place)

    def _on_press(self, place: str, button: str) -> None:
        self._board.press(place, button)

    def _on_view(self, opened: bool) -> None:
        self._views += 1 if opened else -1
        self._abandoned = self._views <= 0
        if opened:  # JupyterLab misses changes that arrive while it restores a notebook's widgets.
            with self._lock:  # Otherwise the state that this sends could overwrite a newer one.
                self.send_state(set(self.keys) - {"_esm", "_css", "_layout"})

    @property
    def _is_seen(self) -> bool:
        return self.comm is not None and not self._abandoned  # A closed widget has no comm.

    def _on_library(self, name: str) -> None:
        """Send a library to a front end that has no Jupyter Server with our routes, such as VS Code or Colab."""
        self.send({"kind": "library", "name": name}, [assets.library(name).read_bytes()])
