"""Runs a one-token op, which overwrites the state that a backward pass would need."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from lengthwise.ops.precision import no_autocast


class _RefuseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "A one-token step is not differentiable: call the op without _step, with T = 1"
        )


def run_step(step: Callable[[], Tensor], q: Tensor, *others: Tensor | None) -> Tensor:
    """Call `step` without autograd, so that a backward pass fails and never loses gradients."""
    with torch.no_grad(), no_autocast(q):
        output = step()
    tracked = [x for x in (q, *others) if x is not None and x.requires_grad]
    if tracked and torch.is_grad_enabled():
        output = _RefuseBackward.apply(output, *tracked)  # type: ignore[no-untyped-call]
    return output
