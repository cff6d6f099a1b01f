"""The manual's Python examples and links. `tests/manual/` runs its commands."""

import re
import runpy

import pytest
import torch
from torchmetrics.functional import f1_score

from tests.models import Net, accuracy, eval_sets, learn, loader
from tests.pages import PAGES, blocks
from tests.runs import ROOT, curves, metrics

EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (_, code) in enumerate(blocks(page, "python"))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_record_the_models_real_scores(code, tmp_path):
    def score(model, samples):
        if "F1Score" not in code:
            return accuracy(model, samples)
        inputs, labels = samples.tensors
        return 100 * f1_score(model(inputs), labels, "multiclass", num_classes=3, average="macro").item()

    model = Net()
    given = {"test_sets": eval_sets(), "train_loaders": [loader(index) for index in range(3)]}
    exec(code, given | {"model": model, "train_on": lambda batch: learn(model, [batch])})
    if (averaged := tmp_path / "averaged.pt").exists():
        model.load_state_dict(torch.load(averaged))
    (found,) = tmp_path.rglob("metrics.json")
    rows = curves(found.parent)[["task_1", "task_2", "task_3"]]
    for row, weights in ((0, Net()), (-1, model)):
        assert rows.iloc[row].tolist() == pytest.approx([score(weights, one) for one in eval_sets()])
    heights = [gap["height"] for gap in metrics(found.parent)["gaps"]]
    falls = [
        rows.iloc[at, task] - rows.iloc[at : at + 7, task].min() for at, task in ((6, 0), (12, 0), (12, 1)) if heights
    ]
    assert heights == pytest.approx(falls)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_is_that_of_the_code():
    for name, make in runpy.run_path(str(ROOT / "docs/tools/reference.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text("utf-8") == make(), "Run `make reference`."
