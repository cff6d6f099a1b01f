"""Finding the source files behind a class or function that a config names."""

import ast
import re
import site
import struct
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path
from traceback import extract_tb, format_exception, format_list

# Their versions are in a run's environment.
_VERSIONED_PACKAGES = {"torch", "torchvision", "lightning", "numpy", "stabgap_pl"}
_INSTALL_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_NOT_THE_USERS = (*map(Path, _INSTALL_FOLDERS), Path(__file__).parents[1])
_COMPUTED_IMPORTS = ("import_module", "__import__")


def is_users_file(path: Path) -> bool:
    return path.suffix == ".py" and not any(map(path.is_relative_to, _NOT_THE_USERS))


def source_files(name: str) -> list[Path]:
    """The files behind a dotted name; none for any other text.

    Of the user's code, that is the module and in turn their modules that it imports. An installed package counts whole.
    """
    package, *inner = name.split(".")
    if not inner or package in _VERSIONED_PACKAGES or not all(map(str.isidentifier, (package, *inner))):
        return []
    found = imported_object(name)  # None if the user's own code is yet to import it
    waiting, files = [name, str(getattr(found, "__module__", None))], set[Path]()
    visited = set(waiting)
    while waiting:
        for spec in _specs_along(module := waiting.pop()):
            path = Path(spec.origin or "")
            if path not in files and is_users_file(path):
                files.add(path)
                imported = set(_imports_of(path, spec.parent or "")) - visited
                visited |= imported
                waiting += imported
            elif (
                found is not None
                and module == name
                and spec.name == package
                and spec.origin
                and package not in sys.stdlib_module_names
            ):
                files.update(_whole(spec) if not is_users_file(path) else ())
    return sorted(files)


def imported_object(name: str) -> object:
    package, *inner = name.split(".")
    return reduce(lambda owner, part: getattr(owner, part, None), inner, sys.modules.get(package))


def is_newer_than_its_import(path: Path) -> bool:
    """Python's cached bytecode has the time and size of the source that was last imported."""
    try:
        with Path(cache_from_source(str(path))).open("rb") as cached:
            flags, *imported = struct.unpack("<4x3I", cached.read(16))
    except (OSError, struct.error):
        return False
    return not (flags or sys.dont_write_bytecode) and imported != [int(path.stat().st_mtime), path.stat().st_size]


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


def without_comments(source: bytes) -> bytes:
    try:
        return ast.unparse(ast.parse(source)).encode()
    except (SyntaxError, ValueError):
        return source


def _specs_along(name: str) -> Iterator[ModuleSpec]:
    """Those of `a`, `a.b` and `a.b.c`, as far as they are modules. Nothing is imported."""
    package, *inner = name.split(".")
    spec = None
    if package == "__main__":
        spec = ModuleSpec(package, None, origin=getattr(sys.modules[package], "__file__", None))
    elif package not in _VERSIONED_PACKAGES:
        with suppress(ImportError, ValueError):
            spec = find_spec(package)
    while spec is not None:
        yield spec
        folders = list(spec.submodule_search_locations or ())
        # Under its last name alone, since a folder without `__init__.py` would look for its parent among the imported.
        part = inner.pop(0) if inner and folders else None
        child = PathFinder.find_spec(part, folders) if part else None
        if child is not None:
            child.name = f"{spec.name}.{part}"
        spec = child


def _imports_of(path: Path, package: str) -> Iterator[str]:
    """Wherever in the file they stand."""
    nodes: Iterable[ast.AST] = ()
    with suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse(path.read_bytes()))
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import, tried in a file that is in no package
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_COMPUTED_IMPORTS) and node.args:
            yield from _modules_meant_by(node.args[0], path, package)


def _modules_meant_by(argument: ast.expr, path: Path, package: str) -> Iterator[str]:
    """A computed name may mean any module of the package that it starts with, or else of the file's own."""
    if isinstance(argument, ast.Constant) and not str(argument.value).startswith("."):
        yield str(argument.value)
        return
    start = re.match(r"f?'(\w+)\.", ast.unparse(argument))
    specs = [*_specs_along(start[1])] if start else []
    if not (specs or package):
        yield from (file.stem for file in path.parent.glob("*.py"))
        return
    for folder in map(Path, specs[0].submodule_search_locations or ()) if specs else [path.parent]:
        files = (file.relative_to(folder).with_suffix("") for file in folder.rglob("*.py"))
        yield from (".".join([specs[0].name if specs else package, *file.parts]) for file in files)


def _whole(spec: ModuleSpec) -> list[Path]:
    folders = spec.submodule_search_locations
    return [file for folder in folders for file in Path(folder).rglob("*.py")] if folders else [Path(str(spec.origin))]
