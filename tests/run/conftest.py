import importlib

import pytest
import torch

from benchmarks.tiny_runs import arguments, write_jobs


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    return write_jobs(tmp_path_factory.mktemp("jobs"))


@pytest.fixture(autouse=True)
def one_thread():
    """As in the child processes, whose results are compared bit for bit."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def train(jobs, out):
    """Runs a command line in this process, and returns its folder."""

    def train(stage="sft", output=out, **settings):
        importlib.import_module(f"minirlhf.{stage}").main(arguments(jobs, stage, output, **settings)[1:])
        return output

    return train
