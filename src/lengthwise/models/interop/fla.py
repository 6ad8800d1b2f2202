"""Reads flash-linear-attention's checkpoints, and the CCQ authors'.

It imports neither library.
"""

import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor

from lengthwise.errors import UserError, first_line
from lengthwise.files import read_json
from lengthwise.models.config import LengthwiseConfig
from lengthwise.models.layers import Entry, rolled

# Each model type's layer options, with FLA's defaults for configs that leave them out.
OPTIONS: dict[str, dict[str, Any]] = {
    "gla": {
        **{"num_heads": 4, "expand_k": 0.5, "expand_v": 1.0},
        **{"use_short_conv": False, "conv_size": 4, "use_output_gate": True},
    },
    "gated_deltanet": {
        **{"num_heads": 6, "num_v_heads": None, "head_dim": 256, "expand_v": 2.0},
        **{"use_short_conv": True, "conv_size": 4, "use_gate": True, "allow_neg_eigval": False},
    },
    "kda": {
        **{"num_heads": 16, "num_v_heads": None, "head_dim": 128, "expand_v": 1.0},
        **{"use_short_conv": True, "conv_size": 4, "allow_neg_eigval": False, "lower_bound": None},
    },
    "gated_deltaproduct": {
        **{"num_heads": 6, "head_dim": 256, "expand_v": 2.0, "num_householder": 1},
        **{"use_short_conv": True, "conv_size": 4, "allow_neg_eigval": False},
        **{"use_output_gate": True, "use_forget_gate": False},
    },
}
_MIXERS = {"gated_deltaproduct": "delta_product"}  # where our name differs
# The keys of a hybrid's `attn`, and ours.
_ATTENTION = {
    **{key: key for key in ("num_heads", "num_kv_heads", "qkv_bias", "o_bias")},
    **{"rope_theta": "rope_theta", "rotary_dim": "rotary_dim", "window_size": "window"},
}
# The CCQ authors' model types, and the backbone of each.
WITH_CCQ = {"ccq_gla": "gla", "ccq_gdn": "gated_deltanet"}
KINDS = [*OPTIONS, *WITH_CCQ]
_DEPTHS = {"gla": 24, "gated_deltanet": 21, "kda": 24, "gated_deltaproduct": 21}
_SHARED = {
    **{"vocab_size": 32000, "hidden_size": 2048, "tie_word_embeddings": False},
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None},
}
# Options that change the function, and the values for which it is the one we compute.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "attnres_block_size": (None,),
    "clamp_min": (None,),
    "elementwise_affine": (True,),
    "feature_map": (None,),
    "hidden_act": ("swish",),
    "output_gate_activation": ("swish", "silu"),
    "use_gk": (True,),
    "use_gv": (False,),
    # Early releases wrote DeltaNet's options into these configs.
    "norm_first": (False,),
    "qk_activation": ("silu",),
    "qk_norm": ("l2",),
    "use_beta": (True,),
    "use_output_norm": (True,),
}
# These choose kernels, shape training or describe the file.
_INERT = re.compile(
    r"_.*|fuse_.*|attn_mode|use_cache|use_l2warp|initializer_range|share_conv_kernel|safe_gate"
    r"|architectures|auto_map|transformers_version|dtype|torch_dtype|max_position_embeddings"
)


def download(source: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    try:
        folder = Path(snapshot_download(source, allow_patterns=["*.json", "*.safetensors"]))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(source, allow_patterns=["pytorch_model*.bin"])
    except (OSError, ValueError) as error:
        raise UserError(f"There is no folder or Hub model {source}: {first_line(error)}") from None
    return folder


def read_config(folder: Path) -> LengthwiseConfig:
    file = folder / "config.json"
    if not file.is_file():
        raise UserError(f"{folder} has no config.json.")
    theirs = read_json(file)
    if (kind := theirs.pop("model_type", None)) not in KINDS:
        raise UserError(f"{folder} holds a {kind!r} model. from_fla reads {', '.join(KINDS)}.")
    has_ccq, kind = kind in WITH_CCQ, WITH_CCQ.get(kind, kind)
    layer = {key: theirs.pop(key, default) for key, default in OPTIONS[kind].items()}
    layer["mixer"] = _MIXERS.get(kind, kind)
    layers = [layer] * theirs.pop("num_hidden_layers", _DEPTHS[kind])
    _place_attention(layers, theirs.pop("attn", None), file)
    ours: dict[str, Any] = {key: theirs.pop(key, default) for key, default in _SHARED.items()}
    ours["norm_eps"] = theirs.pop("norm_eps", theirs.pop("rms_norm_eps", 1e-6))
    width = int(ours["hidden_size"] * (theirs.pop("hidden_ratio", None) or 4) * 2 / 3)
    ours["intermediate_size"] = theirs.pop("intermediate_size", None) or 256 * -(-width // 256)

    supported = {**_SUPPORTED, "num_kv_heads": (None, layer["num_heads"]), "expand_k": (1,)}
    if has_ccq:
        layer["ccq"] = {
            "centered": theirs.pop("subtract_mean", True),
            "initial_strength": theirs.pop("erase_lambda_init", 0.01),
        }
        if kind == "gla":  # Their GLA layer has no switch, so false would have no clear meaning.
            layer["unit_keys"], supported["enable_ccq"] = True, (True,)
        else:
            ours["ccq_enabled"] = theirs.pop("enable_ccq", True)
    if unknown := [key for key in theirs if key not in supported and not _INERT.fullmatch(key)]:
        keys = ", ".join(unknown)
        raise UserError(f"{file} has the unknown key {keys}, which might change the model.")
    for key, value in theirs.items():
        if key in supported and value not in supported[key]:
            raise UserError(f"{file} has {key}={value!r}, which Lengthwise does not implement.")
    return LengthwiseConfig(layers=rolled(layers), **ours)


def _place_attention(layers: list[Entry], attn: Any, file: Path) -> None:
    """`attn` describes some layers of attention, or is a list of such descriptions."""
    for spec in attn if isinstance(attn, list) else [attn] if attn else []:
        if not (isinstance(spec, dict) and "num_heads" in spec and spec.get("layers") is not None):
            raise UserError(f"In {file}, attn needs layers and num_heads.")
        for key in spec.keys() - {"layers", *_ATTENTION}:
            raise UserError(f"{file} has the unknown key attn.{key}, which might change the model.")
        given = {ours: spec[key] for key, ours in _ATTENTION.items() if spec.get(key) is not None}
        for index in spec["layers"]:
            if index not in range(len(layers)):
                raise UserError(f"In {file}, attn names the layer {index}, which does not exist.")
            layers[index] = {"mixer": "attention", **given}


def read_weights(folder: Path, config: LengthwiseConfig) -> dict[str, Tensor]:
    """The checkpoint's tensors under our names, which are those of FLA's current layout."""
    weights: dict[str, Tensor] = {}
    for name, tensor in _tensors(folder).items():
        if name.endswith(".mlp.gate_proj.weight") and len(tensor) == 2 * config.intermediate_size:
            gate, up = (half.clone() for half in tensor.chunk(2))
            weights |= {name: gate, name.replace("gate_proj", "up_proj"): up}
        elif not name.endswith(".attn.D"):  # Older Gated DeltaNets saved it, and never read it.
            name = name.replace(".g_norm.", ".g_norm_swish_gate.")
            weights[name.replace(".erase_lambda_proj.", ".ccq.gate.")] = tensor
    if config.tie_word_embeddings and "model.embeddings.weight" in weights:
        weights["lm_head.weight"] = weights["model.embeddings.weight"]
    return weights


def check_weights(folder: str, found: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    for name in sorted(found.keys() | wanted.keys()):
        if name not in wanted:
            raise UserError(f"The checkpoint in {folder} has the unknown key {name}.")
        if name not in found:
            raise UserError(f"The checkpoint in {folder} lacks {name}.")
        if found[name].shape != wanted[name].shape:
            raise UserError(
                f"In {folder}, {name} has the shape {list(found[name].shape)}, but the config "
                f"asks for {list(wanted[name].shape)}."
            )


def _tensors(folder: Path) -> dict[str, Tensor]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        files = [folder / name]
        if not files[0].is_file() and (index := folder / f"{name}.index.json").is_file():
            files = [folder / shard for shard in set(read_json(index)["weight_map"].values())]
        elif not files[0].is_file():
            continue
        return {key: tensor for file in files for key, tensor in _load(file).items()}
    raise UserError(f"{folder} has no model.safetensors or pytorch_model.bin.")


def _load(file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix == ".bin":
            return dict(torch.load(file, map_location="cpu", weights_only=True))
        return load_file(file)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"Cannot read {file}: {first_line(error)}") from None
