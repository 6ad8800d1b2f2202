"""Mamba2 (arXiv:2405.21060), with transformers' parameter names.

Its state-space model is GLA with one decay per head: q = C, k = B, v = Δ x and g = Δ A.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lengthwise.nn.basics import RMSNorm, split_heads
from lengthwise.nn.ccq import CCQOptions
from lengthwise.nn.convolution import ShortConvolution
from lengthwise.nn.decay import reset_decay
from lengthwise.nn.linear_mixer import LinearMixer, LinearState
from lengthwise.nn.mixer import Call, divide, require_positive
from lengthwise.nn.projections import project, projection
from lengthwise.ops.layers import swiglu
from lengthwise.ops.precision import widen
from lengthwise.ops.rules import GLA


class Mamba2(LinearMixer):
    """The Mamba2 block. Published models stack it with no MLP between.

    Args:
        num_heads, head_dim: The value heads, which share ``expand · hidden_size`` channels. Either
            gives the other; with neither, a head has 64 channels.
        state_size: The size of B and C.
        n_groups: The number of B and C heads. CCQ has one λ and one covariance for each.
        use_bias: Whether the two projections have a bias.
        ccq: True, or the options of `CCQ`. It also normalises C, which plain Mamba2 does not.
    """

    output_name = "out_proj"

    def __init__(
        self,
        hidden_size: int,
        num_heads: int | None = None,
        *,
        head_dim: int | None = None,
        expand: int = 2,
        state_size: int = 128,
        n_groups: int = 1,
        conv_size: int = 4,
        conv_bias: bool = True,
        use_bias: bool = False,
        ccq: bool | CCQOptions | None = None,
        norm_eps: float = 1e-6,
    ) -> None:
        require_positive(expand=expand, state_size=state_size)
        inner, name = expand * hidden_size, "expand · hidden_size"
        if num_heads is None:
            num_heads = divide(inner, name, 64 if head_dim is None else head_dim, "head_dim")
        if divide(inner, name, num_heads, "num_heads") != head_dim and head_dim is not None:
            raise ValueError(f"num_heads · head_dim must equal {name} ({inner})")
        divide(num_heads, "num_heads", n_groups, "n_groups")
        super().__init__(hidden_size, n_groups, state_size, ccq)
        self.num_v_heads, self.inner_size = num_heads, inner

        convolved = inner + 2 * n_groups * state_size
        self.in_proj = projection(hidden_size, inner + convolved + num_heads, use_bias)
        self.conv1d = ShortConvolution(convolved, conv_size, conv_bias)
        self.A_log = nn.Parameter(torch.empty(num_heads))
        self.dt_bias = nn.Parameter(torch.empty(num_heads))
        self.D = nn.Parameter(torch.empty(num_heads))
        self.norm = RMSNorm(inner, norm_eps, n_groups)
        self.out_proj = projection(inner, hidden_size, use_bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_decay(self.A_log, self.dt_bias, lowest_rate=1)
        nn.init.ones_(self.D)

    def mix(self, x: Tensor, state: LinearState | None, call: Call) -> tuple[Tensor, LinearState]:
        inner, keys = self.inner_size, self.num_heads * self.key_size
        gate, xBC, dt = project(self.in_proj, x, self.backend).split(
            [inner, inner + 2 * keys, self.num_v_heads], -1
        )
        (xBC,), histories = self.convolve([(self.conv1d, xBC)], state, call)
        x, B, C = xBC.split([inner, keys, keys], -1)
        x = split_heads(x, self.num_v_heads)
        B, C = split_heads(B, self.num_heads), split_heads(C, self.num_heads)

        step = F.softplus(widen(dt) + self.dt_bias)
        v, g = (x * step[..., None]).to(x.dtype), -widen(self.A_log).exp() * step
        C, moments = self.clean(C, B, state, call)
        y, memory = self.recall(GLA(q=C, k=B, v=v, g=g[..., None]), state, call, scale=1.0)

        y = torch.addcmul(y, self.D[:, None], x).to(x.dtype).flatten(-2)
        y = swiglu(gate, y, self.backend)
        y = project(self.out_proj, self.norm(y), self.backend)
        return y, LinearState(memory, histories, moments)
