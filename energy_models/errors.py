"""The error for a mistake in what a user gave us."""


class InputError(ValueError):
    """A file, folder or setting cannot be used. The command line prints the message and exits with 2."""
