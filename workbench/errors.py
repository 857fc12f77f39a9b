"""The one kind of error that is the user's to mend."""

import textwrap


class UserError(ValueError):
    """A mistake in the user's input. The message names the cause and the cure, and is shown without a traceback."""


def gist(error: object) -> str:
    """Of a library's message, as much as fits into one of ours."""
    return textwrap.shorten(str(error).strip().partition("\n")[0], 300, placeholder=" …")
