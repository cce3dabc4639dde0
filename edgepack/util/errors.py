"""The one exception that users are meant to see."""


class EdgepackError(Exception):
    """A fault that the user can mend. Its message names the thing, the cause and the remedy."""
