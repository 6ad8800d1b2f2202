"""Gated linear attention and the gated delta rule.

Shapes: B batch, T tokens, N sequences, H key heads, HV value heads, K and V head sizes.
"""

from torch import Tensor

from lengthwise.ops import backends, checks
from lengthwise.ops.backends import BackendName
from lengthwise.ops.precision import no_autocast, state_dtype
from lengthwise.ops.stepping import run_step
from lengthwise.ops.triton.support import fla_obstacle


def gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backend: BackendName | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Gated linear attention: ``S = diag(exp(g)) S + k vᵀ``, then ``o = scale · Sᵀ q``.

    Args:
        q, k: ``[B, T, H, K]``.
        v: ``[B, T, HV, V]``. HV is a multiple of H; consecutive value heads share a key head.
        g: Log decay, at most 0. ``[B, T, HV, K]`` per channel, or ``[B, T, HV]`` per head.
        scale: Defaults to ``K ** -0.5``.
        initial_state: ``[N, HV, K, V]`` in float32 (float64 for float64 inputs). Not modified.
        output_final_state: Whether to return the state after the last token.
        mask: ``[B, T]`` bool. A false token neither decays nor writes, and its output is zero.
        cu_seqlens: The N + 1 offsets of sequences packed in one row (B = 1).
        backend: A named backend runs or raises. None picks the fastest that applies.

    Returns:
        The output, shaped and typed like v, and the final state or None.
    """
    g = _check_inputs(q, k, v, g, mask, "BT", per_channel=True)
    return _run(
        q, k, v, g, None, scale, initial_state, output_final_state, mask, cu_seqlens, backend
    )


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backend: BackendName | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule: ``S = exp(g) S``, ``S += β k (v − Sᵀ k)ᵀ``, ``o = scale · Sᵀ q``.

    g and beta are ``[B, T, HV]``. q and k are taken as given: normalise k yourself, since the
    recurrence is stable only while ``β ‖k‖² <= 2``. Everything else is as in `gla`.
    """
    g = _check_inputs(q, k, v, g, mask, "BT", per_channel=False)
    _check_beta(beta, v, "BT")
    return _run(
        q, k, v, g, beta, scale, initial_state, output_final_state, mask, cu_seqlens, backend
    )


def gla_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    state: Tensor,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
    backend: BackendName | None = None,
) -> Tensor:
    """One token of `gla`, with no T axis. It updates `state` in place and is not differentiable."""
    g = _check_inputs(q, k, v, g, mask, "B", per_channel=True)
    return _step(q, k, v, g, None, state, scale, mask, backend)


def gated_delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
    backend: BackendName | None = None,
) -> Tensor:
    """One token of `gated_delta_rule`, as `gla_step` is of `gla`."""
    g = _check_inputs(q, k, v, g, mask, "B", per_channel=False)
    _check_beta(beta, v, "B")
    return _step(q, k, v, g, beta, state, scale, mask, backend)


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    scale: float | None,
    state: Tensor | None,
    output_final_state: bool,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    backend: BackendName | None,
) -> tuple[Tensor, Tensor | None]:
    scale = checks.scale(scale, q.shape[-1])
    checks.flag("output_final_state", output_final_state)
    sequences = checks.sequences(cu_seqlens, q)
    if state is not None:
        _check_state("initial_state", state, sequences, q, v)
    with no_autocast(q):
        return backends.select(
            backend, q, lambda: fla_obstacle(q, k, v, g, beta, state)
        ).recurrence(q, k, v, g, beta, scale, state, mask, cu_seqlens, output_final_state)


def _step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    state: Tensor,
    scale: float | None,
    mask: Tensor | None,
    backend: BackendName | None,
) -> Tensor:
    factor = checks.scale(scale, q.shape[-1])
    _check_state("state", state, q.shape[0], q, v)
    checks.writable("state", state)
    step = backends.select(backend, q).recurrence_step
    return run_step(lambda: step(q, k, v, g, beta, factor, state, mask), q, k, v, g, beta)


def _check_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    mask: Tensor | None,
    token_axes: str,
    *,
    per_channel: bool,
) -> Tensor:
    """Check what every recurrence takes, and return g with a last axis of K or 1."""
    tokens = checks.queries_and_keys(q, k, token_axes)
    checks.tensor("v", v, {**tokens, "HV": None, "V": None}, (q.dtype,), q.device)
    (key_heads, key_size), (value_heads, value_size) = q.shape[-2:], v.shape[-2:]
    if value_heads == 0 or value_heads % key_heads or value_size == 0:
        raise ValueError(
            f"v needs a multiple of the {key_heads} key heads and at least one channel, "
            f"got shape {list(v.shape)}"
        )
    per_channel = per_channel and isinstance(g, Tensor) and g.ndim >= q.ndim
    channels = {"K": key_size} if per_channel else {}
    checks.tensor("g", g, {**tokens, "HV": value_heads, **channels}, checks.FLOATS, q.device)
    checks.mask(mask, tokens, q.device)
    return g if per_channel else g.unsqueeze(-1)


def _check_beta(beta: Tensor, v: Tensor, token_axes: str) -> None:
    names = [*token_axes, "HV"]
    checks.tensor("beta", beta, dict(zip(names, v.shape, strict=False)), checks.FLOATS, v.device)


def _check_state(name: str, state: Tensor, sequences: int, q: Tensor, v: Tensor) -> None:
    checks.tensor(
        name,
        state,
        {"N": sequences, "HV": v.shape[-2], "K": q.shape[-1], "V": v.shape[-1]},
        (state_dtype(q.dtype),),
        q.device,
    )
