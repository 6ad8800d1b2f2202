"""Opens a saved model, with errors that a user can act on."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForImageTextToText
from transformers.utils import logging

from lengthwise.errors import UserError
from lengthwise.models import adapters, versions
from lengthwise.models.causal_lm import LengthwiseForCausalLM
from lengthwise.models.config import LengthwiseConfig
from lengthwise.models.interop import fla_config, foreign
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
    source: str,
    only_ours: bool = False,
    dtype: torch.dtype = torch.float32,
    foreign_dtype: torch.dtype | str | None = None,
) -> Any:
    """A model of ours or FLA's, or any causal LM of transformers. No code is taken from the Hub.

    `foreign_dtype` takes the place of `dtype` for a model of transformers. An adapter is merged in
    fp32.
    """
    logging.disable_progress_bar()
    if (base := base_of(source)) is not None:
        model = _adapted(base, source)
        return as_ours(model) if only_ours else model
    stored = foreign.stored_config(source)
    if not stored and not Path(source).exists():  # On the Hub, an adapter has no config.json.
        with foreign.opening(source):
            folder = snapshot_download(source, allow_patterns=["adapter_*", "README.md"])
        if adapters.read_config(folder):
            return load_causal_lm(folder, only_ours)
    kind = stored.get("model_type")
    if fla_config.is_fla(stored):
        return LengthwiseForCausalLM.from_fla(source, dtype=dtype)
    ours = kind == LengthwiseConfig.model_type
    if only_ours and str(kind) in FAMILIES:
        return LengthwiseForCausalLM.from_transformers(source, dtype=dtype)
    if only_ours and not ours:
        raise UserError(
            f"{source} is a {kind!r} model, not one of Lengthwise or FLA. Of transformers' "
            f"models, these can be imported: {', '.join(FAMILIES)}."
        )
    model, unused = foreign.open_model(source, stored, dtype if ours else foreign_dtype or dtype)
    if ours and unused:  # Published checkpoints often contain parts that the model does not use.
        raise UserError(f"The weights in {source} do not fit its config, for example {unused[0]}.")
    return model


def as_ours(model: Any) -> LengthwiseForCausalLM:
    """It uses up a model of transformers."""
    if isinstance(model, LengthwiseForCausalLM):
        return model
    return LengthwiseForCausalLM.taking_over(model)


def base_of(source: str) -> str | None:
    """The model that this folder's adapter was trained on, or None if it contains no adapter."""
    if (config := adapters.read_config(source)) is None:
        return None
    base = locate(config["base_model_name_or_path"])
    if not Path(base).is_dir() and config.get("revision"):
        with foreign.opening(base):
            base = snapshot_download(base, revision=config["revision"])
    return str(versions.base_as_adapted(Path(source), Path(base))) if Path(base).is_dir() else base


def _adapted(base: str, folder: str) -> Any:
    tensors = adapters.read_tensors(folder)
    if any(".language_model." in name for name in tensors):  # It was trained with a vision tower.
        stored = foreign.stored_config(base)
        model, _ = foreign.open_model(base, stored, torch.float32, AutoModelForImageTextToText)
    else:
        model = load_causal_lm(base)
    return adapters.merged(model, folder, tensors)
