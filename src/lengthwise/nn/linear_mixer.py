"""The part that all linear-attention mixers share: convolutions, CCQ and the memory itself."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lengthwise import ops
from lengthwise.nn.convolution import ShortConvolution
from lengthwise.nn.curvature import CCQ, CCQOptions
from lengthwise.nn.mixer import Call, Mixer, check_rows, may_step
from lengthwise.ops.backends import HasBackend


@dataclass(frozen=True, eq=False)
class LinearState:
    """A linear mixer's state. Its size does not depend on the number of tokens."""

    memory: Tensor  # S, [N, HV, K, V]
    histories: tuple[Tensor, ...]  # one for each convolution
    moments: ops.KeyMoments | None


torch.export.register_dataclass(LinearState, serialized_type_name="lengthwise.nn.LinearState")


class LinearMixer(Mixer[LinearState], HasBackend):
    """A mixer that writes keys and values to a matrix and reads it with queries."""

    state_type = LinearState
    ccq: CCQ | None

    def __init__(
        self, hidden_size: int, num_heads: int, key_size: int, ccq: bool | CCQOptions | None
    ) -> None:
        super().__init__(hidden_size)
        self.num_heads, self.key_size = num_heads, key_size
        self.ccq = None
        if ccq is not None and ccq is not False:
            self.ccq = CCQ(num_heads, key_size, **({} if ccq is True else ccq))

    def convolve(
        self, pairs: list[tuple[ShortConvolution, Tensor]], state: LinearState | None, call: Call
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Run each convolution on its input. Returns the outputs and the new histories."""
        before = [None] * len(pairs) if state is None else state.histories
        results = [conv(x, history, call) for (conv, x), history in zip(pairs, before, strict=True)]
        return tuple(y for y, _ in results), tuple(history for _, history in results)

    def clean(
        self, q: Tensor, k: Tensor, state: LinearState | None, call: Call
    ) -> tuple[Tensor, ops.KeyMoments | None]:
        """The query that reads the memory: q itself without CCQ."""
        if self.ccq is None:
            return q, None
        moments = None
        if state is not None and self.ccq.corrects:
            moments = state.moments
            if moments is None:
                raise ValueError("state was made with CCQ off and lacks its moments: start afresh")
            if may_step(q, state.memory, call):
                return self.ccq.step(q[:, 0], k[:, 0], moments, _one(call.mask))[:, None], moments
        q, moments = self.ccq(q, k, moments, call.mask, call.cu_seqlens)
        return q, moments

    def recall(
        self,
        inputs: list[Tensor],
        state: LinearState | None,
        call: Call,
        scale: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run GLA on [q, k, v, g], or the delta rule on [q, k, v, g, beta]."""
        delta = len(inputs) == 5
        if state is not None:
            check_rows(state.memory, call)
            if may_step(inputs[0], state.memory, call):
                step: Any = ops.gated_delta_rule_step if delta else ops.gla_step
                token = [x[:, 0] for x in inputs]
                o = step(
                    *token, state.memory, scale=scale, mask=_one(call.mask), backend=self.backend
                )
                return o[:, None], state.memory
        op: Any = ops.gated_delta_rule if delta else ops.gla
        o, memory = op(
            *inputs,
            scale=scale,
            initial_state=None if state is None else state.memory,
            output_final_state=True,
            mask=call.mask,
            cu_seqlens=call.cu_seqlens,
            backend=self.backend,
        )
        return o, memory


def _one(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask[:, 0]
