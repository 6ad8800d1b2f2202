"""Gated DeltaNet (arXiv:2412.06464), with flash-linear-attention's parameter names."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lengthwise.nn.basics import Linear, RMSNorm, split_heads
from lengthwise.nn.ccq import CCQOptions
from lengthwise.nn.decay import reset_decay
from lengthwise.nn.linear_mixer import LinearMixer, LinearState
from lengthwise.nn.mixer import Call, check_rows, divide, may_step, require_positive
from lengthwise.nn.shortcuts import bypassable, delta_net_step
from lengthwise.ops.layers import unit
from lengthwise.ops.precision import widen
from lengthwise.ops.rules import Delta

SLOW_DECAY = 0.002  # a token


@bypassable
class GatedDeltaNet(LinearMixer):
    """The gated delta rule on unit queries and keys, between a convolution and a gated norm.

    Args:
        head_dim: The size of a key head. Defaults to ``hidden_size / num_heads``.
        expand_v: The size of a value head, as a multiple of `head_dim`.
        num_v_heads: A multiple of `num_heads`, and by default equal to it.
        use_gate: Whether the normalised output is gated.
        allow_neg_eigval: Doubles β, so that a write can flip the sign of what is stored.
        induction_start: Starts as a head that recalls what followed the current token, and
            that forgets slowly.
        ccq: True, or the options of `CCQ`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int = 4,
        *,
        head_dim: int | None = None,
        expand_v: float = 2.0,
        num_v_heads: int | None = None,
        use_gate: bool = True,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        allow_neg_eigval: bool = False,
        induction_start: bool = False,
        ccq: bool | CCQOptions | None = None,
        norm_eps: float = 1e-6,
    ) -> None:
        if head_dim is None:
            head_dim = divide(hidden_size, "hidden_size", num_heads, "num_heads")
        value_heads = num_heads if num_v_heads is None else num_v_heads
        require_positive(head_dim=head_dim, num_heads=num_heads, num_v_heads=value_heads)
        divide(value_heads, "num_v_heads", num_heads, "num_heads")
        keys = num_heads * head_dim
        values = value_heads * head_dim * expand_v
        value_size = divide(values, "num_v_heads · head_dim · expand_v", value_heads, "num_v_heads")
        values = value_heads * value_size
        super().__init__(hidden_size, num_heads, head_dim, ccq)
        self.num_v_heads, self.use_short_conv = value_heads, use_short_conv
        self.allow_neg_eigval, self.induction_start = allow_neg_eigval, induction_start

        self.q_proj = Linear(hidden_size, keys)
        self.k_proj = Linear(hidden_size, keys)
        self.v_proj = Linear(hidden_size, values)
        self.a_proj = Linear(hidden_size, value_heads)
        self.b_proj = Linear(hidden_size, value_heads)
        self.A_log = nn.Parameter(torch.empty(value_heads))
        self.dt_bias = nn.Parameter(torch.empty(value_heads))
        if use_short_conv:
            self.add_convolutions(keys, values, conv_size, conv_bias)
        self.g_proj = Linear(hidden_size, values) if use_gate else None
        self.o_norm = RMSNorm(value_size, norm_eps)
        self.o_proj = Linear(values, hidden_size)
        self.reset_parameters()
        if induction_start:
            self.start_as_induction_head(self.q_proj, self.k_proj)

    def reset_parameters(self) -> None:
        reset_decay(self.A_log, self.dt_bias, lowest_rate=1e-4)
        if self.induction_start:
            nn.init.zeros_(self.A_log)
            nn.init.constant_(self.dt_bias, math.log(math.expm1(SLOW_DECAY)))

    def mix(self, x: Tensor, state: LinearState | None, call: Call) -> tuple[Tensor, LinearState]:
        if state is not None and may_step(x, state.memory, call):
            check_rows(state.memory, call)
            if (y := delta_net_step(self, x, state, call.mask)) is not None:
                return y, state
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        histories: tuple[Tensor, ...] = ()
        if self.use_short_conv:
            (q, k, v), histories = self.convolve_each(q, k, v, state, call)
        else:
            q, k, v = F.silu(q), F.silu(k), F.silu(v)
        q, k = split_heads(q, self.num_heads), split_heads(k, self.num_heads)
        v = split_heads(v, self.num_v_heads)

        g = -widen(self.A_log).exp() * F.softplus(widen(self.a_proj(x)) + self.dt_bias)
        beta = widen(self.b_proj(x)).sigmoid() * (2 if self.allow_neg_eigval else 1)
        if self.ccq is None:
            q, moments = unit(q, self.backend), None
        else:
            q, moments = self.clean(q, k, state, call)
        rule = Delta(q=q, k=unit(k, self.backend), v=v, g=g[..., None], beta=beta)
        o, memory = self.recall(rule, state, call)

        gate = None if self.g_proj is None else split_heads(self.g_proj(x), self.num_v_heads)
        y = self.o_proj(self.o_norm(o, gate).flatten(-2))
        return y, LinearState(memory, histories, moments)
