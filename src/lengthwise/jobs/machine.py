"""``lengthwise info`` and ``lengthwise bench``."""

from collections.abc import Iterable

import torch

from lengthwise import hardware
from lengthwise.bench.timing import Comparison
from lengthwise.errors import UserError, suggest
from lengthwise.ops import backends
from lengthwise.ops.native import builds
from lengthwise.progress import track


def info() -> dict[str, str]:
    """The device, the backends and the versions."""
    device = hardware.pick_device("auto")
    try:
        in_use = builds.instruction_set() if builds.SUPPORTED else None
    except ValueError as error:
        raise UserError(str(error)) from None
    return {
        "device": f"{device} ({hardware.device_name(device)})",
        "threads": str(torch.get_num_threads()),
        "training dtype": str(hardware.compute_dtype("auto", device)).removeprefix("torch."),
        "backends": "reference, torch" + ", native" * bool(in_use),
        "default backend": backends.resolve(None, device, torch.float32),
        "instruction set": (
            f"{in_use} (of {', '.join(builds.SUPPORTED)})" if in_use else builds.WHY_UNAVAILABLE
        ),
        **hardware.versions(),
    }


def bench(
    *, shapes: Iterable[str] = (), rounds: int = 7, threads: int | None = None
) -> list[Comparison]:
    """Time the delta rule beside transformers' on the CPU, after checking that they agree.

    Args:
        shapes: Some of "small", "qwen" and "paper". Defaults to all.
    """
    from lengthwise.bench.delta_rule import SHAPES, compare  # `info` need not load transformers.

    shapes = list(shapes) or list(SHAPES)
    for shape in shapes:
        if shape not in SHAPES:
            raise UserError(f"There is no shape {shape!r}. {suggest(shape, SHAPES)}")
    if rounds < 1 or (threads is not None and threads < 1):
        raise UserError("--rounds and --threads must be at least 1.")
    before = torch.get_num_threads()
    comparisons: list[Comparison] = []
    torch.set_num_threads(threads or before)
    try:
        with track("Timing", len(shapes)) as advance:
            for shape in shapes:
                comparisons += compare(shape, SHAPES[shape], rounds)
                advance(1, "")
    finally:
        torch.set_num_threads(before)
    return comparisons
