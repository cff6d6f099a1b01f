"""What the name of a column, a tag or a file says."""

import re
from collections.abc import Iterable
from functools import lru_cache

OWN_TAG = re.compile(r"([\w-]+?)(?<!_final)/task_(\d+)(_\w+)?", re.IGNORECASE)
TASK_WORDS = frozenset({"task", "t", "exp", "experience", "dataloader", "idx", "domain", "context"})

_BETWEEN_JOINED_WORDS = re.compile(r"(?<=[a-z])(?=[A-Z]|task)|(?<=[A-Z])(?=[A-Z][a-z]{2})")

# By the ending of a word, since `valacc` is one word.
_METRICS = {
    "accuracy": re.compile(r"(?!inacc)\w*acc(s|uracy|uracies)?"),
    "perplexity": re.compile(r"\w*(pplx?|perplexity|perplexities)|perp"),
    "error": re.compile(r"\w*err(s|ors?|rate|orrate)?|[wc]er|r?mse|mae|misclassifi\w+|inacc\w*"),
    "loss": re.compile(r"\w*(loss|losses|entropy)|nll|b?ce|xent|bp[bc]"),
}
_COUNTS_NO_TASKS = frozenset(
    {"top", "topk", "f", "k", "class", "layer"}
    | {"seed", "run", "version", "fold", "trial", "rep", "repeat", "replicate", "model", "rank"}
)
SUMMARY_WORDS = frozenset({"avg", "average", "mean", "overall", "all", "total", "best", "max", "min", "worst", "seen"})


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """
    >>> words("Val/AccTask2 (%)")
    ('val', 'acc', 'task', '2')
    """
    return tuple(re.findall(r"[^\W\d_]+|\d+", _BETWEEN_JOINED_WORDS.sub(" ", name).lower()))


def is_alike(first: str, second: str) -> bool:
    """Whether two names differ only in case and punctuation."""
    return words(first) == words(second) or words(first.lower()) == words(second.lower())


def is_summary(name: str) -> bool:
    """Whether the name is that of an average or the like, and so of no single task."""
    return not SUMMARY_WORDS.isdisjoint(words(split_run(name)[1]))


def split_run(name: str) -> tuple[str, str]:
    """W&B's exports put the run's name before each key.

    >>> split_run("calm-sun-7 - val_acc")
    ('calm-sun-7 - ', 'val_acc')
    """
    run, dash, key = name.rpartition(" - ")
    return run + dash, key


def metric_of(name: str) -> str | None:
    """
    >>> [metric_of(name) for name in ("valAcc", "test_error_task1", "focal-loss - f1", "grad_accum")]
    ['accuracy', 'error', None, None]
    """
    run, key = split_run(name)
    for text in (key, run * (len(words(run)) == 1)):  # "Loss - task 1" is no run
        if found := next((one for one, word in _METRICS.items() if any(map(word.fullmatch, words(text)))), None):
            return found
    return None


def is_lower_better(name: str) -> bool:
    return metric_of(name) not in (None, "accuracy")


def numbering(name: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The name's words with # for each number that may count tasks, and those numbers.

    >>> numbering("top1_acc/dataloader_idx_2")
    (('top', '1', 'acc', 'dataloader', 'idx', '#'), (2,))
    """
    pattern, numbers = list[str](), list[int]()
    for word in words(name):
        counts = word.isdecimal() and _COUNTS_NO_TASKS.isdisjoint(pattern[-1:])
        pattern.append("#" if counts else word)
        numbers += [int(word)] if counts else []
    return tuple(pattern), tuple(numbers)


def counting_order(name: object) -> list[str | int]:
    """A key that sorts as a person counts.

    >>> sorted(["task_10", "task_9"], key=counting_order)
    ['task_9', 'task_10']
    """
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))]


def listed(names: Iterable[str], characters: int = 300) -> str:
    """As many of the names as fit in a short message."""
    text = ""
    for name in names:
        if text and len(text) + len(name) > characters:
            return f"{text}, ..."
        text += f"{', ' * bool(text)}{name[:characters]!r}"
    return text or "none"
