"""Runs a one-token op, which overwrites the state that a backward pass would need."""

from collections.abc import Callable

import torch
from torch import Tensor

from lengthwise.ops.derivatives import refusing
from lengthwise.ops.precision import no_autocast


def run_step(step: Callable[[], Tensor], q: Tensor, *others: Tensor | None) -> Tensor:
    """Call `step` without autograd, so that a backward pass fails and never loses gradients."""
    with torch.no_grad(), no_autocast(q):
        output = step()
    message = "A one-token step is not differentiable: call the op without _step, with T = 1"
    return refusing(message, output, q, *others)
