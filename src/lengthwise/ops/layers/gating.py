"""The activation of the MLP."""

import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops.backends.dispatch import BackendName, fused_layers, layer_kernels


def swiglu(gate: Tensor, up: Tensor, backend: BackendName | None) -> Tensor:
    if kernels := layer_kernels(backend, gate, up):
        return kernels.swiglu(gate, up)
    if fused := fused_layers(backend, gate):
        return fused.swiglu(gate, up)
    return F.silu(gate) * up
