import runpy

import pytest

from tests.runs import ROOT, metrics


@pytest.mark.parametrize("example", sorted((ROOT / "examples/integrations").glob("*.py")), ids=lambda path: path.stem)
def test_examples_show_a_gap(example):
    summary = metrics(runpy.run_path(str(example))["gaps"].directory)
    assert summary["status"] == "finished"
    assert summary["gaps"][0]["relative_height"] > 0.01
