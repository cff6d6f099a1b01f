"""Telling whether the subfolders of an image folder are its classes or its splits."""

import re
from pathlib import Path

from stabgap_pl.errors import InputError

_TRAIN = ("train", "training")
_HELD_OUT = (("test", "testing"), ("val", "valid", "validation", "eval", "evaluation", "dev"))
_LAYOUTS = "Lay it out as train/<class>/ and test/<class>/, or as <class>/ with the images directly inside."


def visible_subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__")))


def find_splits(folder: Path) -> tuple[Path, Path] | None:
    """The training and the test folder, or None if the subfolders are classes."""
    inner = {path: [one.name for one in visible_subfolders(path)] for path in visible_subfolders(folder)}
    # Beside other classes, a folder of images that is called "train" or "test tube" is a class too.
    are_all_named = all(_is_named(path, (*_TRAIN, *_HELD_OUT[0], *_HELD_OUT[1])) for path in inner)
    has_both = all(any(_words(path) in names for path in inner) for names in (_TRAIN, _HELD_OUT[0]))
    candidates = [path for path in inner if inner[path] or are_all_named or has_both]
    train, *held_out = (_choose(candidates, names) for names in (_TRAIN, *_HELD_OUT))
    test = held_out[0] or held_out[1]
    if train and test and train != test:
        return train, test
    if found := train or test:
        missing = "test or val" if train else "train"
        raise InputError(f"{folder} has a split {found.name!r}, but no {missing} folder. {_LAYOUTS}")
    first, *others = inner.values() or [[]]
    if len(first) > 1 and others and all(names == first for names in others):
        found_in_each = ", ".join(first[:3])
        raise InputError(f"Each subfolder of {folder} holds {found_in_each}, so either may be classes. {_LAYOUTS}")
    return None


def _words(path: Path) -> str:
    return " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.name).lower()))


def _is_named(path: Path, names: tuple[str, ...]) -> bool:
    """
    >>> [_is_named(Path(name), _TRAIN) for name in ("Training", "seg_train", "trainset", "TrainImages", "strain")]
    [True, True, True, True, False]
    """
    return any(re.sub(r"(set|data|images)$", "", word) in names for word in _words(path).split())


def _choose(folders: list[Path], names: tuple[str, ...]) -> Path | None:
    named = [path for path in folders if _is_named(path, names)]
    best = [path for path in named if path.name.lower() == names[0]] or named
    if len(best) > 1:
        raise InputError(f"Both {best[0]} and {best[1].name} may be the {names[0]} split. Name that one {names[0]}.")
    return best[0] if best else None
