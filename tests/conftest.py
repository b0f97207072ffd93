import os
import signal

import pytest
import tiny
import torch

if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as in a background job, whose children could not be interrupted
    signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores; tests of threading ask for their own


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=tiny.BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=list(tiny.KINDS))
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def tokenizer_dir(tmp_path_factory):
    return tiny.write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def folder(tmp_path, tokenizer_dir):
    """A hybrid checkpoint with a tokenizer."""
    tiny.llm("hybrid", tokenizer_dir).save(tmp_path / "model")
    return tmp_path / "model"
