"""The `reference` backend: the formulas, one token at a time. Slow, and the place to start reading.

Shapes: q, k [B, T, H, K]; v [B, T, H, V]; g [B, T, H, K or 1]; beta [B, T, H]; S [B, H, K, V].
"""

import torch
from torch import Tensor


def scan(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, S: Tensor
) -> tuple[Tensor, Tensor]:
    """Decay, write, read. The delta rule writes only what the state does not already recall."""
    outputs = []
    for t in range(q.shape[1]):
        S = g[:, t].exp()[..., None] * S
        written = v[:, t]
        if beta is not None:
            written = beta[:, t, :, None] * (written - _read(S, k[:, t]))
        S = S + _outer(k[:, t], written)
        outputs.append(_read(S, q[:, t]))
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
