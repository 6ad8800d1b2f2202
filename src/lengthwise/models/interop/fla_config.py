"""The configs of flash-linear-attention's models and of the CCQ authors', as ours.

It imports neither library, so FLA's defaults are stated here.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from transformers import GenerationConfig

from lengthwise.errors import UserError
from lengthwise.models.config import LengthwiseConfig
from lengthwise.models.interop.families.family import step_limit
from lengthwise.models.interop.keys import Keys, portable
from lengthwise.models.layers import Entry, rolled, without_idle_options
from lengthwise.nn.mixers.gla import ACTIVATIONS
from lengthwise.nn.options import divide

SHARED = {
    **{"vocab_size": 32000, "hidden_size": 2048, "tie_word_embeddings": False},
    **{"bos_token_id": 1, "eos_token_id": 2},
}
# These choose kernels or shape training. FLA's models never read the last four.
IDLE = {
    *("attn_mode", "safe_gate", "use_l2warp", "fuse_norm", "fuse_swiglu", "fuse_cross_entropy"),
    *("fuse_linear_cross_entropy", "share_conv_kernel", "use_gk", "use_gv", "use_decay_gate"),
}
# Options of one mixer, or of an early release, which stay behind in the configs of others. With
# these values, they describe the model that FLA builds anyway.
LEFTOVERS: dict[str, tuple[object, ...]] = {
    "attention_bias": (False,),
    "clamp_min": (None,),
    "elementwise_affine": (True,),
    "expand_k": (1,),
    "feature_map": (None,),
    "layer_type": ("normal",),
    "norm_first": (False,),
    "output_gate_activation": ("swish", "silu"),
    "qk_activation": ("silu",),
    "qk_norm": ("l2",),
    "skip_householder_values": (False,),
    "use_beta": (True,),
    "use_beta_conv": (False,),
    "use_beta_conv1d": (False,),
    "use_linear_projs": (True,),
    "use_output_norm": (True,),
}
# The keys of a hybrid's `attn`, and ours.
ATTENTION = {
    **{key: key for key in ("num_heads", "num_kv_heads", "qkv_bias", "o_bias")},
    **{"rope_theta": "rope_theta", "rotary_dim": "rotary_dim", "window_size": "window"},
}
# FLA's Mamba2 has the model type of transformers'. Only FLA writes these keys.
MAMBA2_MARKS = {"norm_eps", "dt_limit", "rmsnorm", "D_has_hdim", "fuse_norm", "fuse_cross_entropy"}


def _options(keys: Keys, **defaults: object) -> Entry:
    return {name: keys.use(name, default) for name, default in defaults.items()}


def _changed(keys: Keys, **defaults: object) -> Entry:
    """Those that are not at their default, which is ours too."""
    found = _options(keys, **defaults)
    return {name: value for name, value in found.items() if value != defaults[name]}


def _gla(keys: Keys) -> Entry:
    entry = {
        "mixer": "gla",
        **_options(keys, num_heads=4, expand_k=0.5, expand_v=1.0, use_output_gate=True),
        **_options(keys, use_short_conv=False, conv_size=4),
        **_changed(keys, clamp_min=None),
    }
    if activation := keys.require("feature_map", None, "swish", *ACTIVATIONS):
        entry["feature_map"] = "silu" if activation == "swish" else activation
    keys.use("num_kv_heads")  # `fla_weights` accounts for these two.
    keys.use("elementwise_affine")
    return entry


def _gated_deltanet(keys: Keys) -> Entry:
    entry = {
        "mixer": "gated_deltanet",
        **_options(keys, num_heads=6, num_v_heads=None, head_dim=256, expand_v=2.0),
        **_options(keys, use_short_conv=True, conv_size=4, use_gate=True, allow_neg_eigval=False),
    }
    if keys.require("output_gate_activation", "swish", "silu", "sigmoid") == "sigmoid":
        entry["output_gate_activation"] = "sigmoid"
    return entry


def _kda(keys: Keys) -> Entry:
    return {
        "mixer": "kda",
        **_options(keys, num_heads=16, num_v_heads=None, head_dim=128, expand_v=1.0),
        **_options(keys, use_short_conv=True, conv_size=4, allow_neg_eigval=False),
        **_options(keys, lower_bound=None),
    }


def _delta_product(keys: Keys) -> Entry:
    """Its authors' code calls the output gate `use_gate`."""
    return {
        "mixer": "delta_product",
        **_options(keys, num_heads=6, head_dim=256, expand_v=2.0, num_householder=1),
        **_options(keys, use_short_conv=True, conv_size=4, allow_neg_eigval=False),
        **_options(keys, use_output_gate=keys.use("use_gate", True), use_forget_gate=False),
    }


def _delta_net(keys: Keys) -> Entry:
    """DeltaNet is a DeltaProduct of one step, with no decay."""
    keys.idle(["use_output_norm"])  # FLA always has the norm.
    heads, expand_k = keys.use("num_heads", 16), keys.use("expand_k", 1.0)
    width = keys.use("hidden_size", SHARED["hidden_size"]) * expand_k
    return {
        "mixer": "delta_product",
        "num_householder": 1,
        "use_forget_gate": False,
        "num_heads": heads,
        "head_dim": divide(width, "hidden_size · expand_k", heads, "num_heads"),
        "expand_v": keys.use("expand_v", 1.0) / expand_k,
        "use_output_gate": keys.use("use_gate", False),
        **_options(keys, use_short_conv=True, conv_size=4, allow_neg_eigval=False),
    }


def _transformer(keys: Keys) -> Entry:
    keys.idle(["elementwise_affine"])  # Its norms always have a gain.
    return {
        "mixer": "attention",
        **_options(keys, num_heads=32, num_kv_heads=None, qkv_bias=False, rope_theta=10000.0),
        "window": keys.use("window_size"),
        "qk_norm": "head" if keys.use("qk_norm") else None,
    }


def _mamba2(keys: Keys) -> Entry:
    """Earlier releases had transformers' names for the norm's epsilon and the step's limits."""
    keys.require("rms_norm", True)
    keys.idle(["A_init_range", "conv_init", "dt_min", "dt_max", "dt_init_floor", "chunk_size"])
    keys.idle(["time_step_rank", "time_step_min", "time_step_max", "time_step_floor"])
    keys.idle(["rescale_prenorm_residual", "residual_in_fp32"])
    keys.idle(["num_heads"])  # FLA derives it.
    return {
        "mixer": "mamba2",
        "mlp": False,
        **_options(keys, head_dim=64, expand=2, state_size=128, n_groups=1, use_bias=False),
        "conv_size": keys.use("conv_kernel", 4),
        "conv_bias": keys.use("use_conv_bias", True),
        **_changed(keys, D_has_hdim=False, rmsnorm=True, norm_before_gate=False),
        **step_limit(keys.use("dt_limit", keys.use("time_step_limit", (0, math.inf)))),
    }


# By the config's model type: what reads a layer, and the default number of layers.
KINDS: dict[str, tuple[Callable[[Keys], Entry], int]] = {
    "gla": (_gla, 24),
    "gated_deltanet": (_gated_deltanet, 21),
    "delta_net": (_delta_net, 24),
    "transformer": (_transformer, 24),
    "kda": (_kda, 24),
    "gated_deltaproduct": (_delta_product, 21),
    "gated_delta_product": (_delta_product, 21),
    "mamba2": (_mamba2, 48),
    "ccq_gla": (_gla, 24),
    "ccq_gdn": (_gated_deltanet, 21),
}


def is_fla(stored: Mapping[str, Any]) -> bool:
    kind = stored.get("model_type")
    return not MAMBA2_MARKS.isdisjoint(stored) if kind == "mamba2" else str(kind) in KINDS


def read(stored: Mapping[str, Any], source: object) -> LengthwiseConfig:
    kind = stored.get("model_type")
    if not is_fla(stored):
        whose = "transformers' " if kind == "mamba2" else ""
        raise UserError(
            f"{source} contains a {whose}{kind!r} model. from_fla reads FLA's {', '.join(KINDS)}."
        )
    try:
        return _read(Keys(stored, source), str(kind))
    except UserError:
        raise
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UserError(f"The config of {source} has a value of the wrong kind: {error}.") from None


def _read(keys: Keys, kind: str) -> LengthwiseConfig:
    read_layer, depth = KINDS[kind]
    layer = read_layer(keys)
    ours = _options(keys, **SHARED)
    layers = [layer] * keys.depth(depth)
    if kind == "mamba2":
        keys.require("hidden_act", "silu", "swish")
        ours |= _options(keys, norm_eps=keys.use("layer_norm_epsilon", 1e-5), pad_token_id=0)
    else:
        keys.require("hidden_act", "swish")
        keys.require("attnres_block_size", None)
        ours |= _options(keys, norm_eps=keys.use("rms_norm_eps", 1e-6), pad_token_id=None)
        width = int(float(ours["hidden_size"]) * (keys.use("hidden_ratio") or 4) * 2 / 3)
        ours["intermediate_size"] = keys.use("intermediate_size") or 256 * math.ceil(width / 256)
        _place_attention(layers, keys)
    if kind.startswith("ccq_"):
        layer["ccq"] = {
            "centered": keys.use("subtract_mean", True),
            "initial_strength": keys.use("erase_lambda_init", 0.01),
        }
    if kind == "ccq_gla":  # Their GLA layer has no switch, so false would have no clear meaning.
        layer["unit_keys"] = keys.require("enable_ccq", True)
    if kind == "ccq_gdn":
        ours["ccq_enabled"] = keys.use("enable_ccq", True)
    ours |= _options(keys, max_position_embeddings=None)

    keys.idle([*IDLE, *GenerationConfig().to_dict()])
    leftovers = {**LEFTOVERS, "num_kv_heads": (None, layer.get("num_heads"))}
    for name in sorted(leftovers.keys() & keys.unread()):
        keys.require(name, *leftovers[name])
    keys.refuse_the_rest()
    effective = without_idle_options(rolled(layers), ours["hidden_size"])  # FLA saves every option.
    return LengthwiseConfig(layers=effective, imported_config=portable(keys.values), **ours)


def _place_attention(layers: list[Entry], keys: Keys) -> None:
    """`attn` describes some layers of attention, or is a list of such descriptions."""
    attn = keys.use("attn") or []
    for spec in attn if isinstance(attn, list) else [attn]:
        if not (isinstance(spec, dict) and "num_heads" in spec and spec.get("layers") is not None):
            raise UserError(f"In {keys.source}, attn needs layers and num_heads.")
        own = Keys(spec, keys.source, "attn.")
        given = {ours: own.use(key) for key, ours in ATTENTION.items() if own.use(key) is not None}
        for index in own.use("layers"):
            if index not in range(len(layers)) or layers[index]["mixer"] == "attention":
                raise UserError(
                    f"In {keys.source}, attn names the layer {index}, which does not exist or is "
                    "named twice."
                )
            layers[index] = {"mixer": "attention", **given}
        own.refuse_the_rest()
