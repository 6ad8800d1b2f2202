"""State passing: each sequence starts from the state in which its predecessor in the batch ended.

The text does not go on, so the model learns to work from any state that a long input could leave
(arXiv:2507.02782). Only states of a fixed size are passed: global attention starts empty.
"""

import torch
from torch import Tensor

from lengthwise import hardware
from lengthwise.data.batches import Batch, generator
from lengthwise.errors import UserError
from lengthwise.models import LengthwiseCache, LengthwiseForCausalLM
from lengthwise.nn.options import MOST_TOKENS
from lengthwise.nn.states import map_tensors, tensors_of


class Carry:
    """It stores this rank's rows, as the flat list of their states' tensors."""

    def __init__(
        self, model: LengthwiseForCausalLM, share: float, rows: Tensor, batch_size: int
    ) -> None:
        bounded = [block.attn for block in model.blocks() if not block.attn.values_per_token()]
        if not bounded:
            raise UserError(
                "train.carry_state needs a recurrent layer, or attention with a window."
            )
        needed = len(rows) * sum(mixer.cache_bytes(MOST_TOKENS, torch.float32) for mixer in bounded)
        if needed > (room := hardware.memory(model.device)):
            raise UserError(
                f"train.carry_state keeps each window whole. That takes {needed / 1e9:,.0f} GB, "
                f"and there are {room / 1e9:,.0f}. Narrow the windows."
            )
        self.model, self.share, self.rows, self.batch_size = model, share, rows, batch_size
        self.ends: list[Tensor] = []
        self._next: list[list[Tensor]] = []  # of the passes of this step so far

    @torch.no_grad()
    def begin(self, seed: int, step: int) -> None:
        """Draw the rows that go on, and find what a state is before any token."""
        draws = torch.from_numpy(generator("carry", seed, step).random(self.batch_size))
        self._goes_on = draws[self.rows] < self.share
        self._next = []
        self._done = 0
        cache = LengthwiseCache()
        nothing = torch.zeros(1, 1, dtype=torch.int64, device=self.model.device)
        self.model(nothing, attention_mask=nothing, cache=cache)
        self._fresh = self.model.model.bounded_states(cache)

    def cache_for(self, part: Batch) -> LengthwiseCache:
        """The start of the next pass. Each document within a row starts afresh."""
        cache, own = LengthwiseCache(), slice(self._done, self._done + len(part.inputs))
        if not self.ends:
            return cache
        documents = _documents(part)
        firsts, goes_on = documents.cumsum(0) - documents, self._goes_on[own]
        if part.starts is not None:
            goes_on = goes_on & ~part.starts[:, 0]
        ends = iter(self.ends)

        def start(fresh: Tensor) -> Tensor:
            state = fresh.repeat_interleave(int(documents.sum()), 0)
            state[firsts[goes_on]] = next(ends)[own].to(state)[goes_on]
            return state

        cache.states = map_tensors(start, self._fresh)
        return cache

    def keep(self, part: Batch, cache: LengthwiseCache) -> None:
        """Note where a pass has ended: in the last document of each row."""
        lasts = _documents(part).cumsum(0) - 1
        states = self.model.model.bounded_states(cache)
        self._next.append([x.detach()[lasts] for x in tensors_of(states)])
        self._done += len(part.inputs)

    def finish(self) -> None:
        self.ends = [torch.cat(parts) for parts in zip(*self._next, strict=True)]


def _documents(part: Batch) -> Tensor:
    """How many sequences each row is packed as."""
    if part.starts is None:
        return torch.ones(len(part.inputs), dtype=torch.int64)
    return 1 + part.starts[:, 1:].sum(1)
