"""Jupyter Server routes for requests that should not go through a kernel, which may be busy and is slow to answer."""

from importlib.resources import files

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import FileFindHandler
from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join
from tornado import web

from .extension.routes import Handler, extension_routes


class ControlHandler(Handler):
    """POST {"folder": ..., "force": false} to stop, save or profile a run. The reply does not wait for the run."""

    @web.authenticated
    @authorized
    async def post(self, action: str) -> None:
        body = self.get_json_body()
        if not isinstance(body, dict) or not isinstance(body.get("folder"), str):
            raise web.HTTPError(400, "Give the run's folder.")
        await self.answer(lambda: {"status": _ask(action, body["folder"], body.get("force") is True)})


def _ask(action: str, name: str, force: bool) -> str:
    # Imported here, so that installing the workbench does not slow down the server's start.
    from .runs.launch.control import request_profile, request_save, request_stop
    from .runs.launch.status import read_state
    from .runs.store.folder import find

    folder = find(name)
    if action == "save":
        request_save(folder)
    elif action == "profile":
        request_profile(folder)
    else:
        request_stop(folder, force)
    return read_state(folder).status


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(app: ServerApp) -> None:
    base = url_path_join(app.base_url, "workbench")
    plotly_folder = {"path": str(files("plotly") / "package_data")}
    editor_folder = {"path": str(files("workbench") / "ui" / "static" / "libraries")}
    routes = [
        (f"{base}/(stop|save|profile)", ControlHandler),
        (rf"{base}/(plotly\.min\.js)", FileFindHandler, plotly_folder),
        (rf"{base}/(codemirror\.min\.js)", FileFindHandler, editor_folder),
    ]
    app.web_app.add_handlers(".*$", [*routes, *extension_routes(base)])
