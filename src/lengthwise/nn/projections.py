"""The layers' projections. Each is exactly an `nn.Linear`, as quantisers look for that class.

So its way of starting is an attribute, and its fast product is a function.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lengthwise.nn.shortcuts import bypassable, is_plain
from lengthwise.ops import layers
from lengthwise.ops.backends.dispatch import BackendName
from lengthwise.torch_private import own_parameters

INIT_STD = 0.02
init_std = ContextVar("init_std", default=INIT_STD)

bypassable(nn.Linear)


@contextmanager
def projections_start_at(std: float) -> Iterator[None]:
    """Give this spread to every projection that is made inside."""
    token = init_std.set(std)
    try:
        yield
    finally:
        init_std.reset(token)


@dataclass(eq=False)
class Start:
    """A projection's `reset_parameters`. A reference to the module itself would be a cycle."""

    parameters: Mapping[str, Tensor]
    std: float | None  # None draws nothing, and leaves zeros
    bias: float = 0.0
    twin: "Start | None" = None  # The weight is a copy of that one's.
    twin_heads: tuple[int, int] = (1, 1)  # Of so many heads of the twin, every nth is copied.

    @torch.no_grad()
    def __call__(self) -> None:
        weight = self.parameters["weight"]
        if self.std is None:
            nn.init.zeros_(weight)
        else:
            nn.init.normal_(weight, std=self.std)
        if self.twin is not None:
            heads, nth = self.twin_heads
            by_head = torch.unflatten(self.twin.parameters["weight"], 0, (heads, -1))
            weight.copy_(by_head[::nth].flatten(0, 1))
        if (bias := self.parameters.get("bias")) is not None:
            nn.init.constant_(bias, self.bias)


def projection(inputs: int, outputs: int, bias: bool = False, **start: object) -> nn.Linear:
    """An `nn.Linear` with normal weights and a zero bias, unless fields of `Start` are given."""
    layer = nn.Linear(inputs, outputs, bias, device="meta")
    layer.weight = nn.Parameter(torch.empty(outputs, inputs))
    if bias:
        layer.bias = nn.Parameter(torch.empty(outputs))
    own = Start(own_parameters(layer), init_std.get())
    vars(own).update(start)
    vars(layer)["reset_parameters"] = own
    own()
    return layer


def start_of(layer: nn.Module) -> Start:
    start: Start = vars(layer)["reset_parameters"]
    return start


def has_start(module: nn.Module) -> bool:
    return isinstance(vars(module).get("reset_parameters"), Start)


def project(layer: nn.Module, x: Tensor, backend: BackendName | None) -> Tensor:
    """``layer(x)``, by the fastest product unless someone has changed or hooked the layer."""
    if type(layer) is nn.Linear and not torch.compiler.is_compiling() and is_plain(layer):
        return layers.linear(x, layer.weight, layer.bias, backend)
    y: Tensor = layer(x)
    return y
