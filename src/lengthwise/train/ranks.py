"""The processes that torchrun starts, as one trainer. A process on its own is the only rank."""

import atexit
import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import gather_object

from lengthwise import hardware
from lengthwise.errors import UserError
from lengthwise.models import LengthwiseForCausalLM
from lengthwise.progress import console
from lengthwise.recipe.train_section import TrainSettings
from lengthwise.train import sharding

T = TypeVar("T")


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_main() -> bool:
    """Whether this is the rank that writes files."""
    return count() == 1 or os.environ.get("RANK") == "0"


def own_device(name: str) -> torch.device:
    """This rank's, also before the ranks have met."""
    device = hardware.pick_device(name)
    if count() == 1 or device.type == "cpu":
        return device
    _check_devices(name, device)
    return torch.device(device.type, int(os.environ.get("LOCAL_RANK", "0")))


class Ranks:
    """Making one waits for all ranks. Every method must then be called by all, in one order."""

    def __init__(self, settings: TrainSettings, model: LengthwiseForCausalLM) -> None:
        self.device = hardware.pick_device(settings.device)
        if count() > 1:
            _check_devices(settings.device, self.device)
        # DDP would wait for ever for the gradient of a part that is absent or frozen.
        idle = any(p.freeze or not (p.attention and p.copy_head) for p in settings.phases)
        options = DistributedDataParallelKwargs(
            find_unused_parameters=idle or not model.config.ccq_enabled
        )
        self.accelerator = Accelerator(
            cpu=self.device.type == "cpu",
            device_placement=False,
            mixed_precision="no",
            kwargs_handlers=[options],
        )
        self.index: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        if self.count != count():
            raise UserError(
                f"WORLD_SIZE is {count()}, but this process is one of {self.count}. Start "
                "several with torchrun, or unset it."
            )
        if self.count > 1 and self.device.type != "cpu":
            self.device = self.accelerator.device
        self.sharded = self.count > 1 and settings.parallel == "fsdp"
        console.quiet = not is_main()

    def prepare(self, model: LengthwiseForCausalLM) -> Any:
        """What to call in the model's place, so that gradients are averaged over the ranks."""
        if self.sharded:  # Accelerate's own FSDP plugin turns into DDP on CPUs, and says nothing.
            sharding.shard(model, self.device)
            return model
        return self.accelerator.prepare(model.to(self.device))

    def holding_gradients(self, model: Any, hold: bool) -> AbstractContextManager[object]:
        """Put the averaging off to a later pass. FSDP has no room to keep whole gradients."""
        return self.accelerator.no_sync(model) if hold and not self.sharded else nullcontext()

    def mean(self, x: torch.Tensor) -> float:
        return float(self.accelerator.reduce(x, "sum")) / self.count

    def any(self, flag: bool) -> bool:
        return flag if self.count == 1 else self.mean(torch.tensor(+flag, device=self.device)) > 0

    def gather(self, value: T) -> list[T]:
        return list(gather_object([value]))

    def finish(self) -> None:
        """Wait for all ranks. Only then is the group closed: after a fault, that could hang."""
        if self.count > 1:
            self.any(False)
            _close_at_exit()


@cache
def _close_at_exit() -> None:
    distributed = torch.distributed
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def _check_devices(name: str, device: torch.device) -> None:
    if ":" in name:
        raise UserError(f"Each rank takes its own device, so train.device cannot be {name!r}.")
    here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if device.type != "cpu" and here > (devices := torch.accelerator.device_count()):
        raise UserError(
            f"This node has {here} ranks for {devices} devices. Start fewer with torchrun."
        )
