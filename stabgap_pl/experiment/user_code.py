"""Finding the source files behind a class or function that a config names."""

import ast
import re
import site
import struct
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, reduce
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path

# Their versions are in a run's environment.
_VERSIONED_PACKAGES = {"torch", "torchvision", "lightning", "numpy", "stabgap_pl"}
_INSTALL_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_NOT_THE_USERS = (*map(Path, _INSTALL_FOLDERS), Path(__file__).parents[1])
_COMPUTED_IMPORTS = ("import_module", "__import__")


def is_users_file(path: Path) -> bool:
    is_ours_or_pythons = any(map(path.is_relative_to, _NOT_THE_USERS))
    return path.suffix == ".py" and not is_ours_or_pythons and not any(map(_holds_libraries, path.parents))


@cache
def _holds_libraries(folder: Path) -> bool:
    """Clusters and stacked environments put more such folders on the path than Python knows as its own."""
    if folder.name in ("site-packages", "dist-packages"):
        return True
    return str(folder) in sys.path and folder != Path.cwd() and any(folder.glob("*.dist-info"))


def source_files(name: str) -> list[Path]:
    """The files behind a dotted name; none for any other text.

    Of the user's code, that is the module and in turn their modules that it imports. An installed package counts whole.
    """
    package, *inner = name.split(".")
    if not inner or package in _VERSIONED_PACKAGES or not all(map(str.isidentifier, (package, *inner))):
        return []
    found = imported_object(name)  # None if the user's own code is yet to import it
    names = [name, str(getattr(found, "__module__", None))]
    files = _closure([spec for one in names for spec in _specs_along(one)])
    top = next(_specs_along(package), None)
    if found is not None and top and top.origin and package not in sys.stdlib_module_names:
        files.update(() if is_users_file(Path(top.origin)) else _whole(top))
    return sorted(files)


def _closure(waiting: list[ModuleSpec]) -> set[Path]:
    """The user's files among these, those that they import, and the scripts that they name, as for a subprocess."""
    files, folders, names, resolved = set[Path](), dict[str, None](), dict[str, None](), set[str]()
    while waiting:
        spec = waiting.pop()
        if (path := Path(spec.origin or "")) not in files and is_users_file(path):
            files.add(path)
            nodes = _nodes_of(path)
            texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
            scripts = [one for one in _places_named(texts, path) if one.suffix == ".py" and one.is_file()]
            waiting += [ModuleSpec(one.stem, None, origin=str(one)) for one in scripts]
            folders |= dict.fromkeys(str(one.parent) for one in scripts)
            if any(isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.path" for node in nodes):
                folders |= dict.fromkeys(str(one) for one in _places_named([".", *texts], path) if one.is_dir())
            names |= dict.fromkeys([*_imports_of(nodes, path, spec.parent or ""), *_modules_run_by(texts)])
        if not waiting:  # a folder that was found later may hold a module that was named earlier
            found = {name: [*_specs_along(name, [*folders])] for name in names if name not in resolved}
            resolved |= {name for name, specs in found.items() if specs}
            waiting += [spec for specs in found.values() for spec in specs]
    return files


def _nodes_of(path: Path) -> list[ast.AST]:
    with suppress(SyntaxError, ValueError):
        return [*ast.walk(ast.parse(path.read_bytes()))]
    return []


def _places_named(texts: list[str], file: Path) -> Iterator[Path]:
    """What short texts may mean as paths, from the file's folder, the one above or the working folder."""
    words = (word for text in texts for word in text.split()[: 20 * ("\n" not in text)])
    for word in dict.fromkeys(word.lstrip("/") for word in words if re.fullmatch(r"[\w./-]{1,100}", word)):
        yield from ((folder / word).resolve() for folder in (file.parent, file.parent.parent, Path.cwd()))


def _modules_run_by(texts: list[str]) -> list[str]:
    return re.findall(r"(?:^| )-m ([\w.]+)", " ".join(texts))


def imported_object(name: str) -> object:
    package, *inner = name.split(".")
    return reduce(lambda owner, part: getattr(owner, part, None), inner, sys.modules.get(package))


def is_newer_than_its_import(path: Path) -> bool:
    """Python's cached bytecode has the time and size of the source that was last imported."""
    try:
        with Path(cache_from_source(str(path))).open("rb") as cached:
            flags, *imported = struct.unpack("<4x3I", cached.read(16))
    except OSError, struct.error:
        return False
    return not (flags or sys.dont_write_bytecode) and imported != [int(path.stat().st_mtime), path.stat().st_size]


def without_comments(source: bytes) -> bytes:
    try:
        return ast.unparse(ast.parse(source)).encode()
    except SyntaxError, ValueError:
        return source


def _specs_along(name: str, folders: Sequence[str] = ()) -> Iterator[ModuleSpec]:
    """Those of `a`, `a.b` and `a.b.c`, as far as they are modules on the path or in `folders`. Nothing is imported."""
    package, *inner = name.split(".")
    spec = None
    if package == "__main__":
        spec = ModuleSpec(package, None, origin=getattr(sys.modules[package], "__file__", None))
    elif package not in _VERSIONED_PACKAGES:
        with suppress(ImportError, ValueError):
            spec = find_spec(package) or PathFinder.find_spec(package, folders)
    while spec is not None:
        yield spec
        folders = list(spec.submodule_search_locations or ())
        # Under its last name alone, since a folder without `__init__.py` would look for its parent among the imported.
        part = inner.pop(0) if inner and folders else None
        child = PathFinder.find_spec(part, folders) if part else None
        if child is not None:
            child.name = f"{spec.name}.{part}"
        spec = child


def _imports_of(nodes: list[ast.AST], path: Path, package: str) -> Iterator[str]:
    """Wherever in the file they stand."""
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
