"""``lengthwise info``."""

import torch

from lengthwise import hardware
from lengthwise.errors import UserError
from lengthwise.ops.backends import dispatch
from lengthwise.ops.backends.native import builds


def info() -> dict[str, str]:
    """The device, the backends and the versions."""
    device = hardware.pick_device("auto")
    try:
        in_use = builds.instruction_set() if builds.SUPPORTED else None
    except ValueError as error:
        raise UserError(str(error)) from None
    usable = [
        name
        for name, offer in dispatch.BACKENDS.items()
        if any(
            offer.applies(d, torch.float32) and not offer.obstacle(d, None)
            for d in (device, torch.device("cpu"))
        )
    ]
    return {
        "device": f"{device} ({hardware.device_name(device)})",
        "threads": str(torch.get_num_threads()),
        "training dtype": str(hardware.compute_dtype("auto", device)).removeprefix("torch."),
        "backends": ", ".join(usable),
        "default backend": dispatch.resolve(None, device, torch.float32),
        "instruction set": (
            f"{in_use} (of {', '.join(builds.SUPPORTED)})" if in_use else builds.WHY_UNAVAILABLE
        ),
        **hardware.versions(),
    }
