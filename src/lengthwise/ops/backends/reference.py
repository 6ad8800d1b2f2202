"""The `reference` backend: the formulas, one token at a time. Slow, and the place to start reading.

Shapes: q, k [B, T, H, K]; v [B, T, H, V]; g [B, T, H, K or 1]; S [B, H, K, V].
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from lengthwise.ops.rules import Rule


def scan(rule: Rule, S: Tensor) -> tuple[Tensor, Tensor]:
    """Decay, write, read."""
    outputs = []
    for t in range(rule.q.shape[1]):
        token = rule.map(partial(torch.select, dim=1, index=t))
        S = token.g.exp()[..., None] * S
        S = S + _outer(token.k, token.written(partial(_read, S)))
        outputs.append(_read(S, token.q))
    return torch.stack(outputs, dim=1), S


def moment(k: Tensor, second: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """A function that gives (Σ k kᵀ) x for each token, and the final sum."""

    def multiply(x: Tensor) -> Tensor:
        outputs = [_read(total, x[:, t]) for t, total in enumerate(_running_sums(k, second))]
        return torch.stack(outputs, dim=1)

    (final,) = deque(_running_sums(k, second), maxlen=1)
    return multiply, final


def _running_sums(k: Tensor, second: Tensor) -> Iterator[Tensor]:
    """Σ k kᵀ through each token. The sum is compensated, as a plain one drifts on long inputs."""
    excess = torch.zeros_like(second)
    for t in range(k.shape[1]):
        term = _outer(k[:, t], k[:, t]) - excess
        total = second + term
        second, excess = total, ((total - second) - term).detach()
        yield second


def _outer(k: Tensor, v: Tensor) -> Tensor:
    return k[..., :, None] * v[..., None, :]


def _read(S: Tensor, q: Tensor) -> Tensor:
    return (S * q[..., None]).sum(-2)
