"""Opens a saved model, with errors that a user can act on."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging

from lengthwise.errors import UserError, first_line
from lengthwise.models import adapters
from lengthwise.models.causal_lm import LengthwiseForCausalLM
from lengthwise.models.config import LengthwiseConfig
from lengthwise.models.interop import fla
from lengthwise.models.interop.families import FAMILIES


def locate(model: str | Path) -> str:
    """What `from_pretrained` takes, for a run folder, a model folder or a Hub name."""
    path = Path(model).expanduser()
    for folder in (path, path / "model"):
        if (folder / "config.json").is_file() or (folder / adapters.CONFIG).is_file():
            return str(folder)
    if (path / "recipe.yaml").is_file():
        raise UserError(f"The run in {path} has no model yet. Run its train command again.")
    if (path / "optimizer.safetensors").is_file():
        raise UserError(f"{path} serves only to resume. To keep a model, set train.keep_at.")
    if path.exists():
        raise UserError(f"{path} is neither a run folder nor a model folder with a config.json.")
    return str(model)


def load_model(source: str) -> LengthwiseForCausalLM:
    """As a model of ours, which it may have to be imported as."""
    model: LengthwiseForCausalLM = load_causal_lm(source, only_ours=True)
    return model


def load_causal_lm(
    source: str, only_ours: bool = False, foreign_dtype: torch.dtype | str = torch.float32
) -> Any:
    """A model of ours or FLA's, or any causal LM of transformers. No code is taken from the Hub."""
    logging.disable_progress_bar()
    if (base := adapters.base_of(source)) is not None:
        model = adapters.merged(load_causal_lm(locate(base)), source)
        return as_ours(model) if only_ours else model
    try:
        kind = LengthwiseConfig.get_config_dict(source)[0].get("model_type")
        if kind in fla.KINDS:
            return LengthwiseForCausalLM.from_fla(source)
        ours = kind == LengthwiseConfig.model_type
        if only_ours and kind in FAMILIES:
            return LengthwiseForCausalLM.from_transformers(source)
        if only_ours and not ours:
            raise UserError(
                f"{source} is a {kind!r} model, not one of Lengthwise or FLA. Of transformers' "
                f"models, these can be imported: {', '.join(FAMILIES)}."
            )
        loaded: Any = _loader(kind).from_pretrained(
            source,
            dtype=torch.float32 if ours else foreign_dtype,
            output_loading_info=True,
            trust_remote_code=False,
        )
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        what = "the model in" if Path(source).exists() else "a folder or a Hub model named"
        raise UserError(f"Cannot open {what} {source}: {first_line(error)}") from None
    model, info = loaded
    # Published checkpoints often hold parts that the language model does not use.
    if odd := sorted({*info["missing_keys"], *(info["unexpected_keys"] if ours else ())}):
        raise UserError(f"The weights in {source} do not fit its config, for example {odd[0]}.")
    return model


def as_ours(model: Any) -> LengthwiseForCausalLM:
    """It uses up a model of transformers."""
    if isinstance(model, LengthwiseForCausalLM):
        return model
    return LengthwiseForCausalLM.taking_over(model)


def _loader(kind: str | None) -> Any:
    """Importing FLA puts its own GPU models in the place of transformers', such as Mamba2."""
    if kind is None or kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForCausalLM
    if CONFIG_MAPPING[kind].__module__.startswith("transformers."):
        return AutoModelForCausalLM
    return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
