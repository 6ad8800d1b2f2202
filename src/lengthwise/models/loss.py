"""Next-token cross-entropy, without holding the logits of all tokens at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops.backends.dispatch import BackendName
from lengthwise.ops.layers import add_product, cross_entropy, linear
from lengthwise.ops.precision import no_autocast, state_dtype
from lengthwise.tokens import IGNORE


def rows_per_block(vocab_size: int, device: torch.device) -> int:
    """Enough rows for efficient products. On a CPU, few enough for a block to stay in cache."""
    return max(128, (2**20 if device.type == "cpu" else 2**26) // vocab_size)


def next_token_targets(labels: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """What each position predicts: the label of the next real token of its own sequence."""
    length = labels.shape[1]
    if mask is None:
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORE)
        following = torch.arange(1, length + 1, device=labels.device)[None]
    else:
        real = torch.where(mask, torch.arange(length, device=labels.device), length)
        following = F.pad(real[:, 1:], (0, 1), value=length).flip(1).cummin(1).values.flip(1)
        targets = (
            F.pad(labels, (0, 1), value=IGNORE).gather(1, following).masked_fill(~mask, IGNORE)
        )
    if cu_seqlens is None:
        return targets
    ends = cu_seqlens[1:].to(labels.device, torch.int64)
    own_end = ends[torch.bucketize(torch.arange(length, device=labels.device), ends, right=True)]
    return targets.masked_fill(following >= own_end, IGNORE)


def summed_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    shares: Tensor,
    backend: BackendName | None = None,
) -> Tensor:
    """Σ shares · cross_entropy(hidden @ weightᵀ, targets), a block of rows at a time."""
    hidden, targets, shares = hidden.flatten(0, -2), targets.flatten(), shares.flatten()
    if not torch.compiler.is_compiling() and not (scored := targets != IGNORE).all():
        hidden, targets, shares = hidden[scored], targets[scored], shares[scored]
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    track = torch.is_grad_enabled()
    with no_autocast(hidden):
        loss: Tensor = _BlockedLoss.apply(hidden, weight, targets, shares, dtype, track, backend)  # type: ignore[no-untyped-call]
    return loss


class _BlockedLoss(torch.autograd.Function):
    """The loss is a scalar, so its gradients are made while each block's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        shares: Tensor,
        dtype: torch.dtype,
        track: bool,
        backend: BackendName | None,
    ) -> Tensor:
        wide = state_dtype(weight.dtype)
        d_hidden = torch.empty_like(hidden) if track and hidden.requires_grad else None
        d_weight = torch.zeros_like(weight, dtype=wide) if track and weight.requires_grad else None
        total, matrix = weight.new_zeros((), dtype=wide), weight.to(dtype)
        rows = rows_per_block(len(weight), weight.device)
        targets = targets.masked_fill(targets == IGNORE, 0)  # Their shares are zero.
        differentiate = d_hidden is not None or d_weight is not None
        for start in range(0, len(hidden), rows):
            block = slice(start, start + rows)
            x, share = hidden[block].to(dtype), shares[block]
            logits = linear(x, matrix, None, backend)
            total += (
                cross_entropy(logits, targets[block], share, differentiate, backend) * share
            ).sum()
            if d_hidden is not None:
                d_hidden[block] = linear(logits, matrix.T, None, backend)
            if d_weight is not None:
                add_product(d_weight, logits.T, x, backend)
        ctx.save_for_backward(d_hidden, None if d_weight is None else d_weight.to(weight.dtype))
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if d is None else d * d_total.to(d.dtype) for d in ctx.saved_tensors)
        return *gradients, *[None] * 5
