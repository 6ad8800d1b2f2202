"""The `reference` backend: the formulas, one token at a time. Slow, and the place to start reading.

Shapes: q, k [B, T, H, K]; v [B, T, H, V]; g [B, T, H, K or 1]; S [B, H, K, V].
"""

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


def moment(q: Tensor, k: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """(Σ k kᵀ) q for each token. The sum is compensated, as a plain one drifts on long inputs."""
    outputs = []
    excess = torch.zeros_like(second)
    for t in range(q.shape[1]):
        term = _outer(k[:, t], k[:, t]) - excess
        total = second + term
        second, excess = total, ((total - second) - term).detach()
        outputs.append(_read(second, q[:, t]))
    return torch.stack(outputs, dim=1), second


def _outer(k: Tensor, v: Tensor) -> Tensor:
    return k[..., :, None] * v[..., None, :]


def _read(S: Tensor, q: Tensor) -> Tensor:
    return (S * q[..., None]).sum(-2)
