"""The one kind of error that is the user's to mend."""


class UserError(ValueError):
    """A mistake in the user's input. The message names the cause and the cure, and is shown without a traceback."""
