"""The suffix match: queries and keys whose product grows with the length of a shared suffix."""

import torch
from torch import Tensor, nn

from lengthwise.nn.options import require_up_to
from lengthwise.ops.backends.dispatch import HasBackend
from lengthwise.ops.history import over_history
from lengthwise.ops.layers import suffix_match
from lengthwise.ops.packing import Layout
from lengthwise.ops.precision import widen

INITIAL_GAIN, FADE = 0.6, 0.85
MOST_TAPS = 256


class SuffixMatch(nn.Module, HasBackend):
    """uₜ = Σ_d gain_d ⊙ roll(qₜ₋d, d), over the latest `taps` tokens and within each head.

    The roll keeps the distances apart, so uₜ · uₛ counts the places at which the texts before t
    and s agree. With uₜ as the query and uₛ₋₁ in the key, attention finds what followed that text.
    """

    def __init__(self, taps: int, num_heads: int, head_dim: int) -> None:
        super().__init__()
        require_up_to(MOST_TAPS, suffix_match=taps)
        if taps > head_dim:
            raise ValueError(f"suffix_match must not exceed head_dim ({head_dim}), got {taps}")
        self.gain = nn.Parameter(torch.empty(taps, num_heads, head_dim))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        distances = torch.arange(len(self.gain), device=self.gain.device)
        self.gain.copy_(INITIAL_GAIN * FADE ** distances[:, None, None])

    def forward(
        self, q: Tensor, history: Tensor | None, mask: Tensor | None, offsets: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For q, [B, T, H, K]: u at each token, u at the real token before it, and the history."""
        rows = widen(q).flatten(2)
        taps = len(self.gain)
        both, history = over_history(self._slide, rows, history, taps, Layout(mask, offsets))
        return both[:, :, 1], both[:, :, 0], history

    def _slide(self, rows: Tensor) -> Tensor:
        u = suffix_match(rows.unflatten(-1, self.gain.shape[1:]), self.gain, self.backend)
        return torch.stack([u[:, :-1], u[:, 1:]], 2)
