"""The error that users can fix themselves."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A setting or file that cannot be used. The message names it and says what to do."""


@contextmanager
def as_input_error(subject: str) -> Iterator[None]:
    """Report whatever code named in a config raises as a fault of that config."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{subject}: {' '.join(str(error).split())[:400] or type(error).__name__}") from error
