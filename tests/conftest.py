import logging
import os
import random
import tempfile
from importlib.util import find_spec

import pytest
from huggingface_hub import constants
from hypothesis import settings
from support import CHARACTERS, make_backend, save_tiny_bert

import nlpkit

if "PYTEST_XDIST_WORKER" in os.environ:  # or the processes' threads would wait on each other
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# Notes on temporary models don't belong in the developer's own cache.
_NOTES = tempfile.TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = constants.HF_ASSETS_CACHE = _NOTES.name

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _plain_logging():
    """A command attaches its own handler, which would hide later messages from caplog."""
    logger = logging.getLogger("nlpkit")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.INFO)


@pytest.fixture(scope="session", params=["torch", "paddle"])
def backend_name(request):
    if not find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    return request.param


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def backend(backend_name, device):
    return make_backend(backend_name, device)


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("tiny-bert"))


@pytest.fixture(scope="session")
def copy_rows():
    rng = random.Random(0)
    texts = {"".join(rng.choices(CHARACTERS, k=rng.randint(3, 24))): None for _ in range(240)}
    return [(text, text) for text in texts]


@pytest.fixture(scope="session")
def copiers(tmp_path_factory, tiny_bert, copy_rows):
    """Each task, trained to copy its input."""
    return {
        task: nlpkit.run(
            task,
            copy_rows,
            backbone=tiny_bert,
            out=tmp_path_factory.mktemp(task),
            precision="fp32",
            max_steps=60,
            eval_steps=60,
            lr=2e-3,
        ).path
        for task in ("unilm-sms", "ernie-gen")
    }
