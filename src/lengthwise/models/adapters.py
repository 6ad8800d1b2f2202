"""Opens the folder of a peft adapter, as its base model with the adapter merged in."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from lengthwise.errors import UserError, first_line
from lengthwise.files import read_json
from lengthwise.models.config import LengthwiseConfig

CONFIG = "adapter_config.json"
PROBE_TOKENS = 16
PROBE_TOLERANCE = 1e-3  # of the largest logit, in fp32
# FLA's other models have our names. Its Mamba2 is opened as ours too, but has these.
FLA_MAMBA2 = {r"^backbone\.layers\.(\d+)\.mixer\.": r"model.layers.\1.attn.", "^backbone": "model"}


def read_config(source: str) -> dict[str, Any] | None:
    """None if the folder contains no adapter."""
    if not (file := Path(source, CONFIG)).is_file():
        return None
    config = read_json(file)
    base = config.get("base_model_name_or_path")
    if not base or not isinstance(base, str) or Path(base, CONFIG).is_file():
        raise UserError(f"In {file}, set base_model_name_or_path to the model that it adapts.")
    return config


def read_tensors(folder: str) -> dict[str, Tensor]:
    if find_spec("peft") is None:
        raise UserError(f"{folder} contains a peft adapter, which needs: pip install peft")
    if not any(Path(folder).glob("adapter_model.*")):  # peft would look for it on the Hub.
        raise UserError(f"The adapter in {folder} has no adapter_model.safetensors.")
    import peft

    try:
        return dict(peft.load_peft_weights(folder, device="cpu"))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"Cannot read the adapter in {folder}: {first_line(error)}") from None


def merged(base: Any, folder: str, tensors: dict[str, Tensor]) -> Any:
    """It uses up the base model. `tensors` are the adapter's."""
    import peft

    try:
        config = peft.PeftConfig.from_pretrained(folder)
        config.base_model_name_or_path = None  # The base may have moved, which peft warns of.
        _refuse_prompt(config, folder)
        table = _name_of(base.get_input_embeddings(), base)
        head = _name_of(base.get_output_embeddings(), base)
        renames = FLA_MAMBA2 if isinstance(base.config, LengthwiseConfig) else None
        with torch.random.fork_rng(devices=[]):
            _resize_as(tensors, table, base)
            model: Any = peft.get_peft_model(base, config)
            found = model.load_adapter(folder, "default", torch_device="cpu", key_mapping=renames)
    except UserError:
        raise
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot open the adapter in {folder}: {first_line(error)}") from None
    # When peft saves whole embeddings, it also writes some of their tensors under a second name.
    unused = [name for name in found.unexpected_keys if not name.startswith((table, head))]
    if odd := sorted([*found.missing_keys, *unused]):
        raise UserError(f"The adapter in {folder} does not fit its base model: see {odd[0]}.")
    return folded(model, folder)


def folded(model: Any, source: str = "this model") -> Any:
    """A PeftModel as the plain model that has its logits. Any other model is returned as it is."""
    if not hasattr(model, "get_base_model"):
        return model
    _refuse_prompt(model.active_peft_config, source)
    base = model.float().eval().get_base_model()
    live = _probe(base)
    _untie(base)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*tie_word_embeddings")
            plain = model.merge_and_unload()
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise UserError(f"Cannot merge the adapter in {source}: {first_line(error)}") from None
    _tie_if_equal(plain)
    if not (_probe(plain) - live).abs().max() <= PROBE_TOLERANCE * live.abs().max():
        raise UserError(
            f"Merging the adapter in {source} would change its logits. Run it in Python, with "
            "peft's PeftModel."
        )
    return plain


def _refuse_prompt(config: Any, source: str) -> None:
    if config.is_prompt_learning:
        raise UserError(
            f"{source} contains a learned prompt, which cannot be merged into the weights. "
            "Run it in Python, with peft's PeftModel."
        )


def _name_of(part: nn.Module, base: nn.Module) -> str:
    """How the names of its tensors begin in an adapter's file."""
    name = next(name for name, module in base.named_modules() if module is part)
    return f"base_model.model.{name}."


def _resize_as(tensors: dict[str, Tensor], table: str, base: Any) -> None:
    """An adapter that was trained with added tokens contains the whole table of embeddings."""
    for name in ("weight", "base_layer.weight", "token_adapter.base_layer.weight"):
        saved = tensors.get(table + name)
        if saved is not None and len(saved) != len(base.get_input_embeddings().weight):
            base.resize_token_embeddings(len(saved), mean_resizing=False)
            return


@torch.no_grad()
def _probe(model: Any) -> Tensor:
    """The logits of a few tokens from across the vocabulary."""
    last = model.config.get_text_config().vocab_size - 1
    tokens = torch.linspace(0, last, PROBE_TOKENS, device=model.device).long()
    logits: Tensor = model(input_ids=tokens[None], use_cache=False).logits
    return logits


def _untie(model: Any) -> None:
    """peft adds an update to a weight in place, so a tied head's would reach the embeddings."""
    tables = {id(p) for p in model.get_input_embeddings().parameters()}
    for module in model.get_output_embeddings().modules():
        if isinstance(module, nn.Linear) and id(module.weight) in tables:
            module.weight = nn.Parameter(module.weight.detach().clone())


def _tie_if_equal(model: Any) -> None:
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    tied = torch.equal(head.weight, table.weight)
    if tied:
        head.weight = table.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = tied
