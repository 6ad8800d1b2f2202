"""The kernel of an LSTM's recurrence, between the matmuls that all tokens share."""

from typing import Any

import torch
from torch import Tensor

from lengthwise.ops.backends.native.arrays import capsules
from lengthwise.ops.backends.native.builds import kernels
from lengthwise.ops.backends.native.matmul_ops import matmul
from lengthwise.ops.backends.native.operators import Kernel
from lengthwise.ops.derivatives import first_order
from lengthwise.ops.precision import no_autocast

# The kernel steps 16 sequences at a time, and needs its weights in the second-level cache.
FEWEST_ROWS, WIDEST = 12, 160


def is_worth_it(hidden: Tensor) -> bool:
    rows, size = hidden.shape
    return rows >= FEWEST_ROWS and size <= WIDEST


class LSTM(Kernel[tuple[Tensor, Tensor]]):
    """From x, the hidden state, the cell, both weights and the bias to y and the last cell.

    All is fp32. Inside, the tokens are the first axis, so that a step's rows lie together.
    """

    @staticmethod
    def compute(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        _, _, hiddens, cells = _run(*inputs)
        return _outputs(hiddens, cells)

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        rows, gates, hiddens, cells = _run(*inputs)
        ctx.save_for_backward(rows, gates, hiddens, cells, *inputs)
        return _outputs(hiddens, cells)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        rows, gates, hiddens, cells, x, _, _, input_weight, weight, _ = ctx.saved_tensors
        d_gates, d_hidden, d_cell = map(torch.empty_like, (gates, hiddens[0], cells[0]))
        d_cell.copy_(d_last)
        kernels().lstm_backward(
            *_recurrence(gates, weight, cells),
            *capsules(dy, d_gates.transpose(0, 1), d_hidden, d_cell),
            torch.get_num_threads(),
        )
        dz = d_gates.view(len(rows), -1)
        wants_dx, _, _, wants_input_weight, wants_weight, wants_bias = ctx.needs_input_grad
        with no_autocast(dy):
            dx = matmul(dz, input_weight).view(len(gates), len(x), -1) if wants_dx else None
            return (
                None if dx is None else dx.transpose(0, 1).contiguous(),
                d_hidden,
                d_cell,
                matmul(dz.T, rows) if wants_input_weight else None,
                matmul(dz.T, hiddens[:-1].flatten(0, 1)) if wants_weight else None,
                dz.sum(0) if wants_bias else None,
            )


def _run(
    x: Tensor, hidden: Tensor, cell: Tensor, input_weight: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """x as a matrix; the gates, [T, B, 4, D]; the hidden states and cells, [T + 1, B, D]."""
    length, (batch, size) = x.shape[1], hidden.shape
    rows = x.transpose(0, 1).flatten(0, 1)
    gates = matmul(rows, input_weight.T).view(length, batch, 4, size)
    hiddens, cells = (x.new_empty(length + 1, batch, size) for _ in range(2))
    hiddens[0], cells[0] = hidden, cell
    kernels().lstm_forward(
        *_recurrence(gates, weight, cells),
        *capsules(bias.view(4, size), hiddens.transpose(0, 1)),
        torch.get_num_threads(),
    )
    return rows, gates, hiddens, cells


def _recurrence(gates: Tensor, weight: Tensor, cells: Tensor) -> tuple[object, ...]:
    return capsules(gates.transpose(0, 1), weight.unflatten(0, (4, -1)), cells.transpose(0, 1))


def _outputs(hiddens: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    y = hiddens[1:].transpose(0, 1).clone(memory_format=torch.contiguous_format)
    return y, cells[-1].clone()
