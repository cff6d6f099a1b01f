"""`stabgap configs`: the shipped configs, for editing."""

import shutil
from pathlib import Path

from stabgap_pl.cli.arguments import CommandParser
from stabgap_pl.errors import InputError


def copy_configs(args: list[str]) -> int:
    parser = CommandParser(prog="stabgap configs", description="Copy the shipped configs to a folder, for editing.")
    parser.add_argument("dir", type=Path, help="folder to copy them to; edited files in it are never overwritten")
    target: Path = parser.parse_args(args).dir
    shipped = _shipped_folder()
    copies = {source: target / source.relative_to(shipped) for source in sorted(shipped.rglob("*.yaml"))}
    for source, copy in copies.items():
        if copy.exists() and copy.read_bytes() != source.read_bytes():
            raise InputError(
                f"{copy} exists and differs from the shipped one. Nothing was copied; name another folder."
            )
    for source, copy in copies.items():
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        print(copy)
    return 0


def _shipped_folder() -> Path:
    """A wheel has them inside the package, a checkout beside it."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
