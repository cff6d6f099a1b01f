import re

import pytest

from tests.models import Net, eval_sets, learn, loader
from tests.runs import ROOT, metrics

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_run(code, tmp_path):
    model = Net()
    given = {"test_sets": eval_sets(), "train_loaders": [loader(index) for index in range(3)]}
    exec(code, given | {"model": model, "train_on": lambda batch: learn(model, [batch])})
    (found,) = tmp_path.rglob("metrics.json")
    assert metrics(found.parent)["final_accuracy"][0][0] > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
