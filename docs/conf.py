"""The manual as a site. Its pages are plain Markdown, and the order of the menu is that of the links in index.md."""

import re
from importlib.metadata import version as installed_version

from sphinx.application import Sphinx

project, author, release = "stabgap", "The stabgap authors", installed_version("stabgap")
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme, html_title, html_show_copyright = "furo", f"stabgap {release}", False


def add_menu(app: Sphinx, name: str, source: list[str]) -> None:
    for section in source[0].split("\n## ")[1:] if name == "index" else ():
        pages = "\n".join(re.findall(r"(?m)^\| \[.*?\]\(([\w-]+)\.md\)", section))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {section.splitlines()[0]}\n\n{pages}\n```\n"


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_menu)
