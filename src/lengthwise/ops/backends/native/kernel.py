"""A kernel as a function that autograd knows."""

from typing import Any

import torch


class Kernel(torch.autograd.Function):
    @staticmethod
    def compute(*args: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def call(cls, *args: Any) -> Any:
        """Autograd's bookkeeping costs more than the kernel does on one token."""
        return cls.apply(*args) if torch.is_grad_enabled() else cls.compute(*args)  # type: ignore[no-untyped-call]
