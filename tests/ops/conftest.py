import pytest
import torch

from lengthwise.ops.native import builds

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


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Fill fresh tensors with NaN, so that an element which a kernel skips shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
