"""What an adapter says about a family, and the parts that several families share."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lengthwise.errors import UserError
from lengthwise.models.layers import Entry

# Options that would change the result, and the values that we implement.
REQUIRED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "is_causal": (True, None),
    "quantization_config": (None,),
    "is_heterogeneous": (False,),
}
# These shape only the start of training, dropout, or how a result is computed.
INERT = {
    *("initializer_range", "attention_dropout", "pretraining_tp", "use_cache"),
    *("max_position_embeddings", "rescale_prenorm_residual", "residual_in_fp32", "chunk_size"),
    *("time_step_rank", "time_step_min", "time_step_max", "time_step_floor"),
    *("linear_a_log_min", "linear_a_log_max", "linear_dt_min", "linear_dt_max"),
    *("linear_dt_init_floor", "use_sliding_window", "max_window_layers"),
}
# The others change their frequencies with the length, and so with what a cache has seen.
STATIC_ROPES = ("default", "linear", "llama3", "yarn")


class Family:
    """An adapter reads every option through `option`, so that one which it misses is noticed."""

    # Parts of transformers' tensor names, and ours. They are replaced in this order.
    renames: ClassVar[dict[str, str]] = {
        ".embed_tokens.": ".embeddings.",
        ".self_attn.": ".attn.",
        ".linear_attn.": ".attn.",
        ".input_layernorm.": ".attn_norm.",
        ".post_attention_layernorm.": ".mlp_norm.",
    }
    norm_eps_name = "rms_norm_eps"

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config, self._read = config, {*REQUIRED, *INERT}

    def layers(self) -> list[Entry]:
        """One entry for each of the model's layers."""
        raise NotImplementedError

    def tensors(self, name: str, x: Tensor) -> dict[str, Tensor]:
        """What one of the model's tensors becomes."""
        for theirs, ours in self.renames.items():
            name = name.replace(theirs, ours)
        return {name: x}

    def option(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return getattr(self.config, name, default)

    def refuse(self, name: str, value: object) -> UserError:
        return UserError(f"The model has {name}={value!r}, which Lengthwise does not implement.")

    def check_options(self) -> None:
        """Call it last. An option of a newer transformers is safe only at its default."""
        for name, allowed in REQUIRED.items():
            if (value := getattr(self.config, name, allowed[0])) not in allowed:
                raise self.refuse(name, value)
        common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
        for field in dataclasses.fields(self.config):
            value = getattr(self.config, field.name)
            if field.name not in common | self._read and value != field.default:
                raise self.refuse(field.name, value)

    def layer_types(self, *known: str) -> list[str]:
        kinds = self.option("layer_types") or [known[0]] * self.option("num_hidden_layers")
        for kind in set(kinds) - set(known):
            raise self.refuse("layer_types", kind)
        return list(kinds)

    def attention(self, partial: bool = False) -> Entry:
        """`partial` says whether the family can rotate only a part of each head."""
        heads, bias = self.option("num_attention_heads"), self.option("attention_bias", False)
        head_dim = self.option("head_dim") or self.option("hidden_size") // heads
        return {
            "mixer": "attention",
            "num_heads": heads,
            "num_kv_heads": self.option("num_key_value_heads") or heads,
            "head_dim": head_dim,
            **({"qkv_bias": True, "o_bias": True} if bias else {}),
            **self._rotary(head_dim, partial),
        }

    def _rotary(self, head_dim: int, partial: bool) -> Entry:
        rope = self.option("rope_parameters") or {}
        if rope.get("rope_theta") is None:
            return {"positions": "none"}
        theta, kind = float(rope["rope_theta"]), rope.get("rope_type", "default")
        share = rope.get("partial_rotary_factor", 1.0)
        if kind not in STATIC_ROPES:
            raise self.refuse("rope_type", kind)
        if share != 1 and not partial:
            raise self.refuse("partial_rotary_factor", share)
        size, found = int(head_dim * share), {"rope_theta": theta}
        if kind == "default":
            return found if size == head_dim else {**found, "rotary_dim": size}
        scaled, gain = ROPE_INIT_FUNCTIONS[kind](self.config)
        plain = theta ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
        factors = (plain / scaled.double()).tolist()
        return {**found, "rotary_dim": size, "rope_factors": factors, "rope_gain": float(gain)}


class DeltaHybrid(Family):
    """A family whose linear layers are Gated DeltaNets, with one convolution for q, k and v."""

    def delta_net(self) -> Entry:
        key_size = self.option("linear_key_head_dim")
        return {
            "mixer": "gated_deltanet",
            "num_heads": self.option("linear_num_key_heads"),
            "num_v_heads": self.option("linear_num_value_heads"),
            "head_dim": key_size,
            "expand_v": self.option("linear_value_head_dim") / key_size,
            "conv_size": self.option("linear_conv_kernel_dim"),
        }

    def tensors(self, name: str, x: Tensor) -> dict[str, Tensor]:
        (name,) = super().tensors(name, x)
        for joined, part in (("conv1d", "conv1d"), ("in_proj_qkv", "proj")):
            if f".attn.{joined}." in name:
                keys = self.option("linear_num_key_heads") * self.option("linear_key_head_dim")
                parts = zip("qkv", x.tensor_split([keys, 2 * keys]), strict=True)
                return {name.replace(joined, f"{role}_{part}"): y.clone() for role, y in parts}
        return {name: x}
