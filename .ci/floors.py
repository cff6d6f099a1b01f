"""Print the oldest allowed release of each dependency, and of those of the extras named, as pip requirements."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = (requirement for extra in sys.argv[1:] for requirement in project["optional-dependencies"][extra])
for requirement in (*project["dependencies"], *extras):
    print(re.sub(r">=([\d.]+).*", r"==\1", requirement))
