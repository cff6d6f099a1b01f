import gc
import os
import sys

import pytest
import torch
from hypothesis import settings

from stabgap_pl.report.page import Page
from stabgap_pl.sweep import worker
from tests.models import plain_curves

# Two test processes share two cores, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # else each full collection walks through all of torch and Lightning


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(scope="session")
def plain():
    return plain_curves()


@pytest.fixture
def trained(monkeypatch):
    """The jobs of a sweep in this process."""
    jobs, real = [], worker.run
    monkeypatch.setattr(worker, "run", lambda job: jobs.append(job) or real(job))
    return jobs


@pytest.fixture
def pictures(monkeypatch):
    """A report's figures by name. They are not saved, which would take most of a test's time."""
    made = {}
    monkeypatch.setattr(Page, "_save", lambda _, picture: made.update({picture.name: picture}) or {"png": ""})
    return made


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, and leaves no seed, thread count or choice of kernels behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    environment, threads = dict(os.environ), torch.get_num_threads()
    yield
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)
