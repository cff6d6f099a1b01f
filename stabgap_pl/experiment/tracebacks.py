"""Showing where in the user's own code an error arose."""

from pathlib import Path
from traceback import extract_tb, format_exception, format_list

from stabgap_pl.experiment.user_code import is_users_file


def with_users_line(error: BaseException) -> str:
    """The message, and the innermost line of the user's own code that led to it, as a traceback shows it."""
    cause: BaseException | None = error
    found = None
    while cause is not None:
        frames = [frame for frame in extract_tb(cause.__traceback__) if is_users_file(Path(frame.filename))]
        found, cause = (
            "\n".join("".join(format_list(frames[-1:])).splitlines()[:2]) or found,
            cause.__cause__ or cause.__context__,
        )
    return f"{error}\n{found}" if found else str(error)


def users_traceback(error: BaseException) -> str:
    """The whole traceback, and again what the user needs most, since that may be far from its end."""
    return f"{''.join(format_exception(error))}\n{type(error).__name__}: {with_users_line(error)}\n"
