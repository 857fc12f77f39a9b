"""The one kind of error that is the user's to fix."""

import textwrap
from typing import Any


class UserError(ValueError):
    """A mistake in the user's input. The message names the cause and the fix, and is shown without a traceback."""


def gist(error: object) -> str:
    """Of a library's message, as much as fits into one of ours."""
    return textwrap.shorten(str(error).strip().partition("\n")[0], 300, placeholder=" …")


class RefusalError(UserError):
    """A user's mistake, with the changes to the spec that fix it."""

    def __init__(self, message: str, **fix: Any) -> None:
        super().__init__(message)
        self.fix = fix


HUB_ANSWERS = {
    401: "the hub asks for a login, or has no such name",
    403: "the hub refuses access",
    404: "the hub has no such name",
    429: "the hub has had too many requests, so try again later",
}


def hub_gist(error: BaseException) -> str:
    """Why a request to the hub failed, in plain words. transformers wraps the HTTP error in others."""
    cause: BaseException | None = error
    while cause:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return HUB_ANSWERS.get(status, f"the hub answers with the error {status}")
        kind = type(cause).__name__  # Versions of huggingface_hub use different HTTP libraries.
        if kind == "OfflineModeIsEnabled":
            return "HF_HUB_OFFLINE is set"
        if any(sign in kind for sign in ("Connect", "Timeout", "Proxy")):
            return "the hub cannot be reached"
        cause = cause.__cause__ or cause.__context__
    return gist(error).rstrip(".")
