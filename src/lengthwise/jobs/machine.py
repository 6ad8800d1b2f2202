"""``lengthwise info``."""

import torch

from lengthwise import hardware
from lengthwise.errors import UserError
from lengthwise.ops import backends
from lengthwise.ops.native import builds
from lengthwise.ops.triton import support


def info() -> dict[str, str]:
    """The device, the backends and the versions."""
    device = hardware.pick_device("auto")
    try:
        in_use = builds.instruction_set() if builds.SUPPORTED else None
    except ValueError as error:
        raise UserError(str(error)) from None
    has_triton = support.applies(device, torch.float32) and not support.obstacle(device)
    return {
        "device": f"{device} ({hardware.device_name(device)})",
        "threads": str(torch.get_num_threads()),
        "training dtype": str(hardware.compute_dtype("auto", device)).removeprefix("torch."),
        "backends": "reference, torch" + ", native" * bool(in_use) + ", triton" * has_triton,
        "default backend": backends.resolve(None, device, torch.float32),
        "instruction set": (
            f"{in_use} (of {', '.join(builds.SUPPORTED)})" if in_use else builds.WHY_UNAVAILABLE
        ),
        **hardware.versions(),
    }
