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
