"""`fp4::_input_gradient` and `fp4::_grouped_input_gradient`: `grad @ w` for a packed w.

Each is one op so that torch.compile neither unrolls the loops nor saves a slab.
"""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from torch_fp4._dispatch.gradients import groups, stacks
from torch_fp4._dispatch.gradients.slabs import read_weight
from torch_fp4._dispatch.gradients.tiles import GatheredRows, Rows, multiply
from torch_fp4.ops import TAGS, library


def _allocate(
    grad: Tensor, w: Tensor, *others: Tensor | None, dtype: torch.dtype, **options: str | None
) -> Tensor:
    return grad.new_empty([*grad.shape[:-1], 2 * w.shape[-1]], dtype=dtype)


def _input_gradient(
    grad: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_global_scale: Tensor | None,
    *,
    dtype: torch.dtype,
    format: str | None = None,
    w_layout: str = "row",
    w_scale_layout: str = "row",
) -> Tensor:
    result = _allocate(grad, w, dtype=dtype)
    if result.numel() == 0 or grad.numel() == 0:
        return result.zero_()
    slices = math.prod(w.shape[:-2])
    data = Rows(
        grad.contiguous().view(slices, -1, w.shape[-2]), result.view(slices, -1, result.shape[-1])
    )
    multiply(data, read_weight(w, w_scale, w_global_scale, format, w_layout, w_scale_layout))
    return result


def _can_read(offsets: Tensor) -> bool:
    """Whether the host can see the groups' sizes without waiting for a device."""
    return offsets.is_cpu


def _grouped_input_gradient(
    grad: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_global_scale: Tensor | None,
    offsets: Tensor,
    *,
    dtype: torch.dtype,
    format: str | None = None,
) -> Tensor:
    rows = len(grad)
    # The extra row takes the products of whatever pads a band.
    result = grad.new_zeros(rows + 1, 2 * w.shape[-1], dtype=dtype)
    if rows == 0 or w.numel() == 0:
        return result[:rows]
    weight = read_weight(w, w_scale, w_global_scale, format)
    if _can_read(offsets):
        for group, (begin, end) in enumerate(pairwise(groups.bounds(offsets, rows).tolist())):
            if begin < end:
                multiply(Rows(grad[None, begin:end], result[None, begin:end]), weight.only(group))
    elif width := stacks.slab_width(grad, weight, dtype):
        stacks.multiply(grad, weight, offsets, width, result[:rows])
    else:
        bands = groups.cut_into_bands(offsets, rows)
        data = GatheredRows(grad, result, bands.rows.clamp(max=rows - 1), bands.rows)
        multiply(data, replace(weight, order=bands.groups))
    return result[:rows]


for _kernel in (_input_gradient, _grouped_input_gradient):
    _name = _kernel.__name__
    library.define(_name + torch.library.infer_schema(_kernel, mutates_args=()), tags=TAGS)
    library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp4::{_name}", _allocate, lib=library)
