"""The routes that the extension calls. They ship with it, and are not a public API."""

import asyncio
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from ..errors import UserError

if TYPE_CHECKING:
    from .overview import Overview


class Handler(APIHandler):
    auth_resource = "kernels"  # Anyone who may use a kernel could do all of this from the kernel.
    # Otherwise an open tab's polling would keep JupyterHub and Binder from shutting down an idle server.
    _track_activity = False

    async def answer(self, work: Callable[[], dict[str, Any]]) -> None:
        """Run `work` in a thread. It does its own imports, so that they do not slow down the server's start."""
        try:
            content = await asyncio.to_thread(work)
        except UserError as error:
            self.set_status(404)  # An HTTPError's message would be taken for a format string.
            content = {"message": str(error)}
        await self.finish(content)


class OverviewHandler(Handler):
    """GET the runs and the GPUs. `path` is the folder that the file browser shows."""

    @web.authenticated
    @authorized
    async def get(self) -> None:
        root = Path(self.settings["server_root_dir"]).expanduser()
        sessions = await self.session_manager.list_sessions()
        paths = [Path(self.get_argument("path", "")), *(Path(session["path"] or "").parent for session in sessions)]
        folders = [root / path for path in paths if not path.is_absolute() and ".." not in path.parts]
        await self.answer(lambda: _overview(root).read(folders))


@cache
def _overview(root: Path) -> "Overview":
    from .overview import Overview

    return Overview(root)


class MonitorHandler(Handler):
    """GET the traits of the monitor of the run in `folder`, or POST it one of its front end's messages."""

    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self._exchange(None)

    @web.authenticated
    @authorized
    async def post(self) -> None:
        message = self.get_json_body()
        if not isinstance(message, dict) or not isinstance(message.get("action"), str):
            raise web.HTTPError(400, "Give the message's action.")
        await self._exchange(message)

    async def _exchange(self, message: dict[str, Any] | None) -> None:
        folder = self.get_argument("folder")

        def exchange() -> dict[str, Any]:
            from .monitors import monitor_of

            return monitor_of(folder).exchange(message)

        await self.answer(exchange)


class FrontEndHandler(Handler):
    """GET the monitor's module and styles, so that the extension holds no copy of them."""

    @web.authenticated
    @authorized
    async def get(self) -> None:
        def read() -> dict[str, Any]:
            from .monitors import front_end

            return front_end()

        await self.answer(read)


def extension_routes(base: str) -> list[tuple[str, type[Handler]]]:
    handlers = {"overview": OverviewHandler, "monitor": MonitorHandler, "front-end": FrontEndHandler}
    return [(f"{base}/lab/{name}", handler) for name, handler in handlers.items()]
