"""Finding the source files behind a class or function that a config names."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

# Their versions are in a run's environment.
_VERSIONED_PACKAGES = {"torch", "torchvision", "lightning", "numpy", "stabgap_pl"}
_INSTALL_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_NOT_THE_USERS = (*map(Path, _INSTALL_FOLDERS), Path(__file__).parents[1])
_COMPUTED_IMPORTS = (b"import_module", b"__import__")


def is_users_file(path: Path) -> bool:
    return path.suffix == ".py" and not any(map(path.is_relative_to, _NOT_THE_USERS))


def source_files(name: str) -> list[Path]:
    """The files behind a dotted name that has been imported; none for any other text.

    Of the user's code, that is the module and in turn their modules that it imports. An installed package counts whole.
    """
    package, *inner = name.split(".")
    if not inner or package not in sys.modules or package in _VERSIONED_PACKAGES:
        return []
    found: object = sys.modules[package]
    for part in inner:
        if (found := getattr(found, part, None)) is None:
            return []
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
            elif module == name and spec.name == package and spec.origin and package not in sys.stdlib_module_names:
                files.update(_whole(spec) if not is_users_file(path) else ())
    return sorted(files)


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
    """Wherever in the file they stand. A computed import may mean any module of the file's own package."""
    source = path.read_bytes()
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func) and node.args:
                yield from (ast.unparse(node.args[0]).strip("'"),)
    if package and any(call in source for call in _COMPUTED_IMPORTS):
        files = (file.relative_to(path.parent).with_suffix("") for file in path.parent.rglob("*.py"))
        yield from (".".join([package, *file.parts]) for file in files)


def _whole(spec: ModuleSpec) -> list[Path]:
    folders = spec.submodule_search_locations
    return [file for folder in folders for file in Path(folder).rglob("*.py")] if folders else [Path(str(spec.origin))]
