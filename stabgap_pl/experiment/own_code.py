"""Which version of stabgap's own training code this is. `make seal` runs this module."""

import hashlib
from functools import cache
from pathlib import Path

# Raise it with any release that changes the curves of some config: users' sweeps are then made anew.
RESULTS_VERSION = "1"
SEAL = Path(__file__).with_name("own_code.seal")

_PACKAGE = Path(__file__).parents[1]
_NO_PART_IN_A_RUN = ("cli/", "report/", "storage/importers/", "integrations/avalanche", "integrations/huggingface")


@cache  # what this process has loaded stays, whatever happens to the files
def own_code() -> str:
    """The same for all releases that give the same results, and something else once the code has been edited."""
    found = source_digest()
    return RESULTS_VERSION if found == SEAL.read_text().strip() else found


def source_digest() -> str:
    names = sorted(path.relative_to(_PACKAGE).as_posix() for path in _PACKAGE.rglob("[!.]*.py"))
    texts = ((_PACKAGE / name).read_text("utf-8") for name in names if not name.startswith(_NO_PART_IN_A_RUN))
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


if __name__ == "__main__":
    SEAL.write_text(f"{source_digest()}\n")
