"""Opens the folder of a peft adapter, as its base model with the adapter merged in."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lengthwise.errors import UserError, first_line
from lengthwise.files import read_json

CONFIG = "adapter_config.json"


def base_of(source: str) -> str | None:
    """The model that this folder adapts, or None if it holds no adapter."""
    if not (file := Path(source, CONFIG)).is_file():
        return None
    base = read_json(file).get("base_model_name_or_path")
    if not base or not isinstance(base, str) or Path(base, CONFIG).is_file():
        raise UserError(f"In {file}, set base_model_name_or_path to the model that it adapts.")
    return base


def merged(base: Any, folder: str) -> Any:
    if find_spec("peft") is None:
        raise UserError(f"{folder} holds a peft adapter, which needs: pip install peft")
    import peft

    try:
        config = peft.PeftConfig.from_pretrained(folder)
        if config.is_prompt_learning:
            raise UserError(
                f"{folder} holds a learned prompt, which cannot be merged into the weights. "
                "Run it in Python, with peft's PeftModel."
            )
        model: Any = peft.get_peft_model(base, config)
        found = model.load_adapter(folder, "default")
        for name in sorted([*found.missing_keys, *found.unexpected_keys]):
            raise UserError(f"The adapter in {folder} does not fit its base model: see {name}.")
        return model.merge_and_unload().eval()
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot merge the adapter in {folder}: {first_line(error)}") from None
