"""Opens a model of transformers, and says what its config and tensors are as ours.

transformers itself reads the files, shard by shard.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lengthwise.errors import UserError, first_line
from lengthwise.models.config import LengthwiseConfig
from lengthwise.models.interop.families import FAMILIES, Family
from lengthwise.models.interop.keys import Keys
from lengthwise.models.layers import rolled

SAME = (
    *("vocab_size", "hidden_size", "max_position_embeddings"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)


@contextmanager
def opening(source: str, what: str | None = None) -> Iterator[None]:
    """Turns what transformers raises on a bad file, or on a bad value in one, into one message."""
    try:
        yield
    except UserError:
        raise
    except (
        *(OSError, ValueError, RuntimeError, SafetensorError, StrictDataclassError),
        *(TypeError, LookupError, ArithmeticError, AssertionError, EOFError, UnpicklingError),
    ) as error:
        if what is None:
            what = "the model in" if Path(source).exists() else "a folder or a Hub model named"
        cause = error.__cause__ if isinstance(error, StrictDataclassError) else None
        raise UserError(f"Cannot open {what} {source}: {first_line(cause or error)}") from None


def stored_config(source: str) -> dict[str, Any]:
    """Empty if the folder has no config.json."""
    with opening(source):
        stored: dict[str, Any] = PreTrainedConfig.get_config_dict(source)[0]
    if not isinstance(stored, dict):
        raise UserError(f"The config.json of {source} must contain a JSON object.")
    for part in (stored, stored.get("text_config")):
        if isinstance(part, dict) and isinstance(part.get("num_hidden_layers"), int):
            Keys(part, source).depth(1)  # transformers would make lists of this length.
    return stored


def open_model(
    source: str, stored: Mapping[str, Any], dtype: torch.dtype | str, loader: Any = None
) -> tuple[Any, list[str]]:
    """The model, and the tensors of its checkpoint that it has no place for."""
    with opening(source):
        config, causal_lm = _config_and_loader(source, stored)
        model, info = (loader or causal_lm).from_pretrained(
            source, config=config, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
    if missing := sorted(info["missing_keys"]):
        raise UserError(f"The weights in {source} do not fit its config: it lacks {missing[0]}.")
    return model, sorted(info["unexpected_keys"])


def _config_and_loader(source: str, stored: Mapping[str, Any]) -> tuple[Any, Any]:
    kind = stored.get("model_type")
    known = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    # Importing FLA puts its own GPU models in the place of transformers', such as Mamba2.
    if known and not CONFIG_MAPPING[str(kind)].__module__.startswith("transformers."):
        loader = causal_lm_class(str(kind))
        return loader.config_class.from_pretrained(source), loader
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if kind in FAMILIES and stored.get("tie_word_embeddings"):
        config.get_text_config().tie_word_embeddings = True  # A vision model's is opened alone.
    return config, transformers.AutoModelForCausalLM


def causal_lm_class(kind: str) -> Any:
    """transformers' own, whatever another library has registered."""
    return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])


def load(source: str, stored: Mapping[str, Any], dtype: torch.dtype | str) -> Any:
    """A model that can be imported. Every tensor of the checkpoint must have its place in it."""
    if not stored:
        raise UserError(f"{source} has no config.json.")
    family_of(stored.get("model_type"), source)
    Keys(stored, source).require("quantization_config", None)
    with opening(source):
        read_config(_config_and_loader(source, stored)[0], source)  # before any download
    model, unused = open_model(source, stored, dtype)
    if unused:
        raise UserError(f"The checkpoint in {source} has the unknown key {unused[0]}.")
    return model


def read_config(theirs: PreTrainedConfig, source: str) -> tuple[LengthwiseConfig, Family]:
    family = family_of(theirs.model_type, source)(theirs, source)
    keys = family.keys
    config = LengthwiseConfig(
        layers=rolled(family.layers()),
        norm_eps=keys.use(family.norm_eps_name),
        intermediate_size=keys.use(family.mlp_width_name),
        tie_word_embeddings=family.tied,
        imported_from=family.config.model_type,
        imported_config=family.stored(),
        **{name: keys.use(name) for name in SAME},
    )
    keys.refuse_the_rest()
    return config, family


def family_of(kind: object, source: str) -> type[Family]:
    if str(kind) not in FAMILIES:
        raise UserError(
            f"{source} is a {kind!r} model. from_transformers reads {', '.join(FAMILIES)}."
        )
    return FAMILIES[str(kind)]
