"""The error that users can fix themselves."""


class InputError(ValueError):
    """A setting or file that cannot be used. The message names it and says what to do."""
