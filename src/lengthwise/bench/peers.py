"""Other libraries' code, as it runs on a CPU."""

import sys
from collections.abc import Callable
from importlib import import_module

from torch import Tensor

Op = Callable[..., tuple[Tensor, object]]


def transformers_delta_rule() -> Op:
    """With FLA installed, earlier 5.x releases swap in its GPU kernel on import. So hide FLA."""
    hidden = "fla" not in sys.modules
    if hidden:
        sys.modules["fla"] = None  # type: ignore[assignment]
    try:
        module = import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    finally:
        if hidden:
            del sys.modules["fla"]
    op: Op = module.torch_chunk_gated_delta_rule
    return op
