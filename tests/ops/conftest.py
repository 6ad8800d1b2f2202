import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Fill fresh tensors with NaN, so that an element which a kernel skips shows."""
    torch.use_deterministic_algorithms(True, warn_only=torch.cuda.is_available())
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _on_the_gpu(pytestconfig):
    if pytestconfig.option.triton and torch.cuda.is_available():
        torch.set_default_device("cuda")
    yield
    torch.set_default_device(None)
