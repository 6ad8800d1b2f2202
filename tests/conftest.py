import os

import pytest
import torch

from lengthwise import jobs
from lengthwise.ops.native import builds
from tests import small

os.environ["HF_HUB_OFFLINE"] = "1"
NATIVE = [f"native-{name}" for name in builds.SUPPORTED] or ["native-missing"]


def choose(name, monkeypatch):
    backend, _, instruction_set = name.partition("-")
    monkeypatch.setenv("LENGTHWISE_ISA", instruction_set)
    return backend


@pytest.fixture(params=["reference", "torch", *NATIVE])
def backend(request, monkeypatch):
    """Each backend, and the native one once per instruction set that this machine runs."""
    return choose(request.param, monkeypatch)


@pytest.fixture(params=NATIVE)
def native(request, monkeypatch):
    return choose(request.param, monkeypatch)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["LENGTHWISE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return small.write_corpus(tmp_path_factory.mktemp("text") / "corpus")


@pytest.fixture(scope="session")
def text_recipe(tmp_path_factory):
    return small.write_recipe(tmp_path_factory.mktemp("recipe") / "text.yaml", small.TEXT)


@pytest.fixture(scope="session")
def pairs_recipe(tmp_path_factory):
    return small.write_recipe(tmp_path_factory.mktemp("recipe") / "pairs.yaml", small.PAIRS)


@pytest.fixture(scope="session")
def text_run(tmp_path_factory, text_recipe, corpus):
    """A finished run. Copy it before changing it."""
    return jobs.train(text_recipe, data=corpus, out=tmp_path_factory.mktemp("run") / "text")
