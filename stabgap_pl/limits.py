"""Size limits, set well above real use, so that a slip of the keyboard fails before it allocates."""

from numbers import Integral

from stabgap_pl.errors import InputError

MAX_TASKS = 200
MAX_STEPS = 10_000_000
MAX_BATCH_SAMPLES = 250_000
MAX_EVAL_SAMPLES = 10_000_000
MAX_STREAMED_EVAL_SAMPLES = 200_000
MAX_WEIGHTS = 1_000_000_000
MAX_IMAGE_SIZE = 1024
MAX_DATASET_BYTES = 8_000_000_000
MAX_SWEEP_RUNS = 100_000
MAX_CONFIG_BYTES = 1_000_000
MAX_CURVE_FILE_BYTES = 2_000_000_000
MAX_CURVE_CELLS = 250_000_000


def check_count(name: str, value: object, *, least: int = 1, most: int | None = None) -> None:
    """Refuse `value` unless it is a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    if most is not None and int(value) > most:
        raise InputError(f"{name} is {int(value):,}; the limit is {most:,}.")
