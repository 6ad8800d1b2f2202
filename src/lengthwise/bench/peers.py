"""transformers' delta rules, as they run on a CPU."""

from importlib import import_module
from typing import Any

import transformers


def qwen(family: str = "qwen3_5") -> Any:
    return import_module(f"transformers.models.{family}.modeling_{family}")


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
