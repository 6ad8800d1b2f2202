"""A derivative that a kernel lacks must fail, and not come out as zero."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.message = message
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(ctx.message)


def refusing(message: str, output: Tensor, *inputs: object) -> Tensor:
    """`output`, which raises if it is differentiated with respect to any of its inputs."""
    tracked = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    if tracked and torch.is_grad_enabled():
        output = _Refusal.apply(message, output, *tracked)  # type: ignore[no-untyped-call]
    return output


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a `backward` whose saved tensors lead to all of the op's inputs.

    torch's `once_differentiable` does not tie its error to those inputs, so `autograd.grad` passes
    it by and leaves the term out.
    """
    message = "This kernel cannot differentiate twice: use backend='torch'"

    @wraps(backward)
    def guarded(ctx: Any, *incoming: Tensor | None) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, *incoming)
        with torch.no_grad():
            gradients = backward(ctx, *incoming)
        inputs = *ctx.saved_tensors, *incoming
        return tuple(d if d is None else refusing(message, d, *inputs) for d in gradients)

    return guarded
