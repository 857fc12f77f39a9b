"""How a run shows in a notebook.

The widgets are built on this package, so it cannot import them. `workbench/__init__.py` registers them here instead.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pathlib import Path  # Every `import workbench` loads this module, so it imports next to nothing.

MimeBundle = tuple[dict[str, Any], dict[str, Any]]  # The data by MIME type, and its metadata.
Renderer = Callable[["Path"], MimeBundle]

_renderer: Renderer | None = None


def register_renderer(renderer: Renderer) -> None:
    global _renderer
    _renderer = renderer


def mimebundle(folder: "Path", plain_text: str) -> MimeBundle:
    data, metadata = _renderer(folder) if _renderer else ({}, {})
    return {**data, "text/plain": plain_text}, metadata
