"""Define the one exception that users are meant to see."""


class EdgepackError(Exception):
    """The user can mend this fault. Its message names the thing, the cause and the remedy."""
