"""Tells the weights that an adapter was trained on from later ones in the same folder.

A saved model's config has a digest of its weight files. The loaded model carries that as a model
tag, and peft writes its base model's tags into the adapter's model card.
"""

import re
from pathlib import Path

from lengthwise.errors import UserError
from lengthwise.files import file_digest, short_digest
from lengthwise.models.config import LengthwiseConfig
from lengthwise.runs.folder import RunFolder

TAG = "lengthwise-weights-"


def weight_files(folder: Path) -> list[Path]:
    return sorted(file for kind in ("*.safetensors", "*.bin") for file in folder.glob(kind))


def version_of(folder: Path) -> str:
    files = [file for file in weight_files(folder) if re.match("(pytorch_)?model", file.name)]
    return short_digest([file_digest(file) for file in files])


def record(folder: Path, config: LengthwiseConfig) -> None:
    """Call it once the weights are saved."""
    config.weights_version = version_of(folder)
    config.to_json_file(folder / "config.json")


def tags(config: LengthwiseConfig) -> list[str]:
    return [TAG + config.weights_version] if config.weights_version else []


def base_as_adapted(adapter: Path, base: Path) -> Path:
    """`base`, or the model that its run kept when it was trained further."""
    run, _ = RunFolder.of_model(base)
    kept = sorted(run.kept.glob("step-*")) if run else []
    card = adapter / "README.md"
    text = card.read_bytes().decode("ascii", "ignore") if card.is_file() else ""
    if wanted := set(re.findall(f"{TAG}([0-9a-f]+)", text)):
        for folder in (base, *kept):
            if version_of(folder) in wanted:
                return folder
        raise UserError(
            f"The adapter in {adapter} was trained on other weights than {base} now contains. Set "
            "base_model_name_or_path in its adapter_config.json to a copy of those. To merge it "
            f"into these anyway, delete the tag {TAG}{min(wanted)} from its README.md."
        )
    if run and kept and base.resolve() == run.model and _written(base) > _written(adapter):
        raise UserError(
            f"{base} was saved after the adapter in {adapter}, which does not record the weights "
            "that it was trained on. Set base_model_name_or_path in its adapter_config.json to "
            f"the right model in {run.kept}, or to a copy of {base}."
        )
    return base


def _written(folder: Path) -> float:
    return max((file.stat().st_mtime for file in weight_files(folder)), default=0)
