"""transformers' Qwen3.5, as it runs on a CPU."""

import sys
from importlib import import_module
from typing import Any

import transformers


def qwen(family: str = "qwen3_5") -> Any:
    """With FLA installed, earlier 5.x releases swap in its GPU kernel on import. So hide FLA."""
    hidden = "fla" not in sys.modules
    if hidden:
        sys.modules["fla"] = None  # type: ignore[assignment]
    try:
        return import_module(f"transformers.models.{family}.modeling_{family}")
    finally:
        if hidden:
            del sys.modules["fla"]


def qwen_model(layer_types: list[str], heads: int, head_dim: int, **sizes: Any) -> Any:
    """A random model. `heads` and `head_dim` are those of its linear attention."""
    config = transformers.Qwen3_5TextConfig(
        num_hidden_layers=len(layer_types),
        layer_types=layer_types,
        linear_num_key_heads=heads,
        linear_num_value_heads=heads,
        linear_key_head_dim=head_dim,
        linear_value_head_dim=head_dim,
        **sizes,
    )
    return qwen().Qwen3_5ForCausalLM(config)
