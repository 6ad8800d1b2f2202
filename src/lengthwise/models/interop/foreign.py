"""Turns a model of transformers into the config and the weights of one of ours.

transformers itself reads the files, shard by shard. Its tensors are then moved and not copied.
"""

from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lengthwise.errors import UserError, first_line
from lengthwise.models.config import LengthwiseConfig
from lengthwise.models.interop.families import FAMILIES, Family
from lengthwise.models.layers import rolled

SAME = ("vocab_size", "hidden_size", "bos_token_id", "eos_token_id", "pad_token_id")


def family_of(kind: object, name: str) -> type[Family]:
    if kind not in FAMILIES:
        raise UserError(
            f"{name} is a {kind!r} model. from_transformers reads {', '.join(FAMILIES)}."
        )
    return FAMILIES[str(kind)]


def load(source: str, dtype: torch.dtype | str) -> Any:
    """transformers' own text model. Every tensor of the checkpoint must have its place in it."""
    try:
        stored = PreTrainedConfig.get_config_dict(source)[0]
        if not stored:
            raise UserError(f"{source} has no config.json.")
        family = family_of(stored.get("model_type"), source)
        if "quantization_config" in stored:
            raise UserError(f"{source} has a quantization_config. Import the unquantised model.")
        # Not the Auto class: importing FLA puts its GPU models in the place of transformers'.
        kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[stored["model_type"]])
        _read_config(family(kind.config_class.from_pretrained(source)))  # before any download
        model, info = kind.from_pretrained(source, dtype=dtype, output_loading_info=True)
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot open {source}: {first_line(error)}") from None
    for name in sorted(info["unexpected_keys"]):
        raise UserError(f"The checkpoint in {source} has the unknown key {name}.")
    for name in sorted(info["missing_keys"]):
        raise UserError(f"The checkpoint in {source} lacks {name}.")
    return model


def take_apart(model: Any) -> tuple[LengthwiseConfig, dict[str, Tensor], GenerationConfig]:
    """It leaves the model empty, so that a tensor which is rearranged is freed at once."""
    family = family_of(model.config.model_type, type(model).__name__)(model.config)
    config, theirs = _read_config(family), model.state_dict()
    ours: dict[str, Tensor] = {}
    # A checkpoint with a head of its own is not tied, whatever its config says.
    config.tie_word_embeddings = model.lm_head.weight is model.get_input_embeddings().weight
    model.to_empty(device="meta")
    while theirs:
        ours |= family.tensors(*theirs.popitem())
    return config, ours, model.generation_config


def _read_config(family: Family) -> LengthwiseConfig:
    config = LengthwiseConfig(
        layers=rolled(family.layers()),
        intermediate_size=family.option("intermediate_size"),
        norm_eps=family.option(family.norm_eps_name),
        tie_word_embeddings=family.option("tie_word_embeddings", False),
        imported_from=family.config.model_type,
        **{name: family.option(name) for name in SAME},
    )
    family.option("num_hidden_layers")
    family.check_options()
    return config
