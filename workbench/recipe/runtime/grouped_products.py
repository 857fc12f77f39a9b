"""Matrix products in which each group of rows has a matrix of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from ..choices import chosen
from .sizes import NF4_BLOCK
from .stacked_experts import dequantized_at_once


def has_grouped_mm(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0)


def aligned(tensor: Tensor) -> Tensor:
    """grouped_mm wants every row to start at a multiple of 16 bytes, which a small rank does not give."""
    zeros = [count for size in reversed(tensor.shape[1:]) for count in (0, -size % 8)]
    dense = tensor.is_contiguous() or (tensor.ndim == 3 and tensor.mT.is_contiguous())
    return tensor if dense and not any(zeros) and not tensor.data_ptr() % 16 else pad(tensor, zeros).contiguous()


def multiply_groups(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if has_grouped_mm(rows.device):
        return grouped_mm(aligned(rows), aligned(matrices), offs=ends)[:, : matrices.size(2)].contiguous()
    groups = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])


def multiply_nf4(
    rows: Tensor, packed: Tensor, scales: Tensor, ends: Tensor, shape: list[int], order: list[int]
) -> Tensor:
    """A large stack is dequantized a stretch of experts at a time, leaving out those that no token chose."""
    count, size, codes = shape[0], shape[1] * shape[2], packed.data.flatten().view(torch.uint8)

    def dequantized(first: int, last: int) -> Tensor:
        # It is asked for flat, since on some CPUs the scales are misread where a row is no multiple of a block.
        return torch.ops.bitsandbytes.dequantize_4bit.default(
            codes[first * size // 2 :][: ((last - first) * size + 1) // 2, None],
            scales[first * size // NF4_BLOCK : -(-last * size // NF4_BLOCK)].to(rows.device),
            NF4_BLOCK, "nf4", [(last - first) * size], rows.dtype,
        ).view(-1, *shape[1:]).permute(order)  # fmt: skip

    if (step := dequantized_at_once(count, size)) == count:  # The host then need not wait for the groups' sizes.
        return multiply_groups(rows, dequantized(0, count), ends)
    result, starts = rows.new_empty(len(rows), shape[order[2]]), [0, *ends.tolist()]
    for first in range(0, count, step):
        last = min(first + step, count)
        if (start := starts[first]) < (end := starts[last]):
            result[start:end] = multiply_groups(rows[start:end], dequantized(first, last), ends[first:last] - start)
    return result


def opaque(inputs: str, empty_result: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    """torch.compile calls such a function as it is, so it neither sees the groups' sizes nor keeps what is inside."""

    def register(function: Callable[..., Tensor]) -> Any:
        name = f"experts::{function.__name__}"
        operator = torch.library.custom_op(name, function, mutates_args=(), schema=f"({inputs}) -> Tensor")
        operator.register_fake(empty_result)
        return operator

    return register


@opaque(
    "Tensor rows, Tensor weight, Tensor? scales, Tensor ends, SymInt[] shape, int[] order",
    lambda rows, weight, scales, ends, shape, order: rows.new_empty(rows.size(0), shape[order[2]]),
)
def stacked_mm(
    rows: Tensor, weight: Tensor, scales: Tensor | None, ends: Tensor, shape: list[int], order: list[int]
) -> Tensor:
    """The weight has this `shape`, whose dimensions in this `order` are the groups, the inputs and the outputs."""
    if chosen.quantized and scales is not None:
        return multiply_nf4(rows, weight, scales, ends, shape, order)
    return multiply_groups(rows, weight.reshape(shape).permute(order), ends)


@opaque(
    "Tensor rows, Tensor gradient, Tensor ends",
    lambda rows, gradient, ends: rows.new_empty(ends.size(0), rows.size(1), gradient.size(1)),
)
def stacked_gradient_mm(rows: Tensor, gradient: Tensor, ends: Tensor) -> Tensor:
    if has_grouped_mm(rows.device):
        result = grouped_mm(aligned(rows).T, aligned(gradient), offs=ends)[:, : rows.size(1), : gradient.size(1)]
        empty = ends.diff(prepend=ends.new_zeros(1)) == 0  # A kernel need not write the result of a group with no rows.
        return result.masked_fill(empty[:, None, None], 0).contiguous()
    cuts = ends[:-1].tolist()
    return torch.stack([a.T @ b for a, b in zip(rows.tensor_split(cuts), gradient.tensor_split(cuts), strict=True)])


class StackedProduct(torch.autograd.Function):
    """It keeps the weight itself for the backward pass. A view or a copy would outlast the strategy's sharding."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, scales: Tensor | None, ends: Tensor, shape: list[int], order: list[int]
    ) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight, scales, ends)
        ctx.layout = shape, order
        return stacked_mm(rows, weight, scales, ends, shape, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (rows, weight, scales, ends), (shape, order) = ctx.saved_tensors, ctx.layout
        of_rows = of_weight = None
        if ctx.needs_input_grad[0]:
            of_rows = stacked_mm(gradient, weight, scales, ends, shape, [order[0], order[2], order[1]])
        if rows is not None:
            of_weight = stacked_gradient_mm(rows, gradient, ends).movedim([0, 1, 2], order).reshape(weight.shape)
        return of_rows, of_weight, None, None, None, None
