"""The one place where a kernel starts."""

from typing import Any

import torch


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
    """On the device of the first argument. Triton would take the current one."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **named)
