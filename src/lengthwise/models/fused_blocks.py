"""A block in training on a CPU, by one fused node for its attention and one for its MLP.

Each half reads its modules' parameters and calls none of their code, so it applies only to modules
that are as we built them. `ops.backends.native.block_ops` must follow any change to their formulas.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.models.blocks import Block
from lengthwise.nn.attention.layer import Attention
from lengthwise.nn.attention.long_range import LongRange
from lengthwise.nn.attention.rotary import Rotary
from lengthwise.nn.attention.softmax import SHORT
from lengthwise.nn.basics import RMSNorm, SwiGLU
from lengthwise.nn.fused import is_unmodified
from lengthwise.ops.backends.dispatch import runs_in_cpp
from lengthwise.ops.backends.native import block_ops
from lengthwise.ops.precision import no_autocast
from lengthwise.torch_private import parameter, submodule

NO_LONG_RANGE = LongRange(key_norm=False, log_scale=False, horizon=None)


def run(
    block: Block,
    scored: int | None,
    x: Tensor,
    state: None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, None]:
    """`Block.forward` without a state. With `scored`, only so many last outputs are right."""
    if block.absent:
        return x, None
    skipped = 0 if scored is None else max(0, x.shape[1] - scored)
    y = _attention(block, x, x.shape[1] - skipped) if mask is None and cu_seqlens is None else None
    if y is None:
        y = block.mix(x, state, mask, cu_seqlens)[0]
        y = y[:, skipped:] if skipped else y
    if block.mlp is not None:
        fused = _mlp(block, y)
        y = block.feed_forward(y) if fused is None else fused
    return torch.cat([x[:, :skipped].detach(), y], 1) if skipped else y, None


def _mlp(block: Block, x: Tensor) -> Tensor | None:
    mlp: Any = block.mlp
    norm = block.mlp_norm
    if block.norms_outputs or not is_unmodified(mlp, SwiGLU):
        return None
    weights = _weights(mlp, ["gate_proj", "up_proj", "down_proj"], norm, x)
    if weights is None:
        return None
    pre_norm = _pre_norm(norm)
    with no_autocast(x):
        y: Tensor = block_ops.MLP.apply(pre_norm, x, norm.weight, *weights)  # type: ignore[no-untyped-call]
    return y


def _attention(block: Block, x: Tensor, queries: int) -> Tensor | None:
    layer: Any = block.attn
    norm: Any = block.attn_norm
    if block.norms_outputs or not block.residual or not _is_plain_attention(layer):
        return None
    names = ["q_proj", "k_proj", "v_proj", "o_proj"]
    weights = _weights(
        layer, names if layer.shift_proj is None else [*names, "shift_proj"], norm, x
    )
    if weights is None:
        return None
    length, pre_norm, softmax = x.shape[1], _pre_norm(norm), layer.softmax
    if pre_norm.dtype != torch.float32 and length > SHORT:  # torch's bf16 kernel is faster.
        return None
    angles = None if layer.rotary is None else _angles(layer.rotary, length)
    heads = block_ops.Heads(layer.head_dim, softmax.scale, softmax.span or length, queries, angles)
    with no_autocast(x):
        y: Tensor = block_ops.Attention.apply(pre_norm, x, norm.weight, heads, *weights)  # type: ignore[no-untyped-call]
    return y


def _is_plain_attention(layer: Any) -> bool:
    if not is_unmodified(layer, Attention):
        return False
    extras = layer.split, layer.qk_norm, layer.g_proj, layer.suffix, layer.slope_proj
    return all(extra is None for extra in extras) and layer.long_range == NO_LONG_RANGE


def _weights(layer: Any, names: list[str], norm: Any, x: Tensor) -> list[Any] | None:
    """Those of the named projections, if the kernels can stand in for them and for the norm."""
    projections: list[Any] = [submodule(layer, name) for name in names]
    if not is_unmodified(norm, RMSNorm) or norm.groups != 1:
        return None
    if not all(is_unmodified(p, nn.Linear) and parameter(p, "bias") is None for p in projections):
        return None
    weights = [p.weight for p in projections]
    tensors = x, norm.weight, *weights
    in_fp32 = all(tensor.dtype == torch.float32 for tensor in tensors)
    native = runs_in_cpp(layer.backend, *tensors) and runs_in_cpp(norm.backend)
    return weights if in_fp32 and native and _matmul_dtype() != torch.float16 else None


def _pre_norm(norm: RMSNorm) -> block_ops.PreNorm:
    return block_ops.PreNorm(norm.eps, _matmul_dtype())


def _matmul_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


@lru_cache(maxsize=32)
def _angles(rotary: Rotary, length: int) -> tuple[Tensor, Tensor]:
    return rotary.angles(torch.arange(length, device="cpu")[None], torch.float32, rotary.gain)
