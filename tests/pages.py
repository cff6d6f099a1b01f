"""The manual's pages, and the code blocks in them."""

import re

from tests.runs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language=r"\w+"):
    """Each one's language and content."""
    return re.findall(rf"```({language})\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
