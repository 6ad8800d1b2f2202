"""A cache as one safetensors file.

Its tensors are numbered. Its metadata has `format`, `version`, `content` and `crc32`. The content
is JSON: the model that filled the cache, its length, its layout and the caller's own metadata.
"""

import json
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from lengthwise.errors import UserError, check_version, first_line
from lengthwise.files import new_file
from lengthwise.models import state_layout
from lengthwise.models.owner import Owner
from lengthwise.nn.mixer import Mixer

FORMAT = "lengthwise-cache"
FORMAT_VERSION = 1


class Stored(NamedTuple):
    owner: Owner
    length: int
    metadata: dict[str, str]
    layout: Any
    tensors: list[Tensor]


def write(path: Path, owner: Owner, length: int, metadata: dict[str, str], state: Any) -> None:
    if owner.weights is None:
        raise UserError(
            "This cache cannot be saved, because it could not record its model's weights. Fill it "
            "without gradients, and with a model that is neither compiled nor sharded."
        )
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise TypeError("A cache's metadata must map strings to strings")
    found: list[Tensor] = []
    layout = state_layout.flatten(state, found)
    # Copies, since safetensors takes neither strided tensors nor two that share their memory.
    tensors = [torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach()) for x in found]
    model = {
        "architecture": owner.architecture,
        "switches": owner.switches,
        "weights": owner.weights.item(),
    }
    content = json.dumps({"model": model, "length": length, "metadata": metadata, "layout": layout})
    header = {
        "format": FORMAT,
        "version": str(FORMAT_VERSION),
        "content": content,
        "crc32": _checksum(content, tensors),
    }
    try:
        with new_file(path) as draft:
            save_file({str(i): x for i, x in enumerate(tensors)}, draft, header)
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {first_line(error)}") from None


def read(path: Path) -> Stored:
    if path.is_dir():
        raise UserError(f"{path} is a folder, and a saved cache is one file.")
    path.open("rb").close()  # safetensors calls any file that it cannot open missing.
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise UserError(f"{path} is a safetensors file, but not a saved cache.")
            version = header.get("version", "")
            check_version(int(version) if version.isdecimal() else version, FORMAT_VERSION, path)
            tensors = [file.get_tensor(str(i)) for i in range(len(file.keys()))]
    except SafetensorError as error:
        raise UserError(
            f"{path} is damaged, or is not a saved cache: {first_line(error)}."
        ) from None
    if header.get("crc32") != _checksum(header.get("content", ""), tensors):
        raise UserError(f"{path} is damaged: it does not match its checksum.")
    content = json.loads(header["content"])
    model = content["model"]
    owner = Owner(
        instance=object(),
        revision=(0, False),
        architecture=model["architecture"],
        switches=model["switches"],
        weights=torch.tensor(model["weights"]),
    )
    return Stored(owner, content["length"], content["metadata"], content["layout"], tensors)


def rebuild(path: Path, stored: Stored, backbone: Any, like: Any) -> Any:
    """The stored state, made of the model's own classes. `like` is its state after one token."""
    kinds = [*_declared_classes(backbone), *_inner_classes(backbone)]
    kinds += state_layout.classes_in(like)
    builder = state_layout.Builder(stored.tensors, {kind.__name__: kind for kind in kinds})
    try:
        return builder.build(stored.layout, like, backbone.device)
    except LookupError as error:
        raise UserError(
            f"{path} contains a state, {error.args[0]!s:.80}, that this model's mixers do not "
            "have in that form. Their code has changed since it was saved."
        ) from None


def _declared_classes(model: nn.Module) -> list[type]:
    """A state may change its class later in a sequence, as a KV cache does that fills a window."""
    namespaces = [
        vars(module)
        for name, module in list(sys.modules.items())
        if name.startswith("lengthwise.nn.attention.")
    ]
    for kind in {type(mixer) for mixer in _mixers(model)}:
        namespaces.append(getattr(kind.mix, "__globals__", {}))
    return [kind for names in namespaces for kind in names.values() if state_layout.is_record(kind)]


def _inner_classes(backbone: Any) -> Iterator[type]:
    """A mixer inside another, such as attention's memory, need not run on the first token."""
    embeddings = backbone.embeddings.weight
    for outer in _mixers(backbone):
        for inner in _mixers(outer)[1:]:
            device = next(outer.parameters(), embeddings).device
            _, state = inner(embeddings.new_zeros(1, 1, inner.hidden_size, device=device))
            yield from state_layout.classes_in(state)


def _mixers(model: nn.Module) -> list[Mixer[Any]]:
    return [module for module in model.modules() if isinstance(module, Mixer)]


def _checksum(content: str, tensors: list[Tensor]) -> str:
    total = zlib.crc32(content.encode())
    for x in tensors:
        total = zlib.crc32(f"{x.dtype} {list(x.shape)}".encode(), total)
        if x.numel():
            total = zlib.crc32(x.flatten().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
