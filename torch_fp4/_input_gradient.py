"""`fp4::_input_gradient`: `grad @ w` for a packed w, expanded one slab at a time.

A slab holds code * block scale, which is exact in bfloat16. Global scales stay out of it and are
applied in float32. It is one op so that torch.compile neither unrolls the loops nor saves a slab.
`fp4::_grouped_input_gradient` is the same for groups of rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product

import torch
from torch import Tensor

from torch_fp4 import _checks, _groups, layouts
from torch_fp4._formats import ROW, Format, ScaleLayout
from torch_fp4.ops import TAGS, library

# The promise is 64 MB, and allocators round sizes up.
_SCRATCH_BYTES = 60_000_000
# The order in which a tile gives up size, and how far. K goes early, as its slabs are independent,
# while those of N must be added up. 4096 x 1024 results still fill an H100's 132 multiprocessors.
# Powers of two from 1024 on cut no block, and no tile of any layout.
_CUTS = (("slices", 1), ("k", 1024), ("m", 4096), ("n", 1024), ("m", 1))
# So many bfloat16 numbers add up to one of each dtype.
_BFLOAT16_TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
_AITER_TILE = 16  # rows and bytes


@dataclass(frozen=True)
class _Weight:
    codes: Tensor  # uint8 [L, N, K/2]
    scale: Tensor  # uint8 [L, padded rows, padded columns]
    global_scale: Tensor | None  # [L, 1, 1] or [L, 1, N]
    format: Format
    is_shuffled: bool
    scale_layout: ScaleLayout
    # For each slice of the product, the slice of w that it takes. Only with row layouts.
    order: Tensor | None = None

    def pick(self, stack: Tensor, slices: slice) -> Tensor:
        return stack[slices] if self.order is None else stack.index_select(0, self.order[slices])

    def only(self, index: int) -> "_Weight":
        global_scale = None if self.global_scale is None else self.global_scale[index, None]
        codes, scale = self.codes[index, None], self.scale[index, None]
        return replace(self, codes=codes, scale=scale, global_scale=global_scale)

    def slab(self, slices: slice, rows: slice, columns: slice, dtype: torch.dtype) -> Tensor:
        if self.is_shuffled:
            codes = self.codes[slices, rows]
            row_tiles = codes.shape[1] // _AITER_TILE
            tiles = codes.reshape(len(codes), row_tiles, -1, _AITER_TILE, _AITER_TILE)
            tiles = tiles[:, :, _divided(columns, 2 * _AITER_TILE)]
            codes = tiles.transpose(2, 3).reshape(*codes.shape[:2], -1)
        else:
            codes = self.pick(self.codes[:, rows, _divided(columns, 2)], slices)
        blocks = _divided(columns, self.format.block_size)
        if self.scale_layout is ROW:
            scale = self.pick(self.scale[:, rows, blocks], slices)
        else:
            scale = layouts._window(self.scale[slices], self.scale_layout, rows, blocks)
        values: Tensor = torch.ops.fp4.dequantize.default(
            codes, scale, format=self.format.name, scale_layout=self.scale_layout.name, dtype=dtype
        )
        return values


def _divided(span: slice, divisor: int) -> slice:
    return slice(span.start // divisor, span.stop // divisor)


def _read_weight(
    w: Tensor,
    w_scale: Tensor,
    global_scale: Tensor | None,
    format: str | None,
    w_layout: str = "row",
    w_scale_layout: str = "row",
) -> _Weight:
    layout = _checks.parse_scale_layout("w_scale_layout", w_scale_layout)
    scales = _checks.Scales("w_scale", w_scale, layout, w, w.dim() - 2)
    found = _checks.check_scales(format, "w", [scales])
    codes = w.view(torch.uint8).reshape(-1, *w.shape[-2:])
    padded = layout.padded(w.shape[-2], 2 * w.shape[-1] // found.block_size)
    scale = w_scale.view(torch.uint8).reshape(-1, *padded)
    if global_scale is not None:
        per_slice = global_scale.shape[-1] if global_scale.dim() else 1
        global_scale = global_scale.reshape(-1, 1, per_slice).expand(len(codes), 1, per_slice)
    return _Weight(codes, scale, global_scale, found, w_layout == "aiter", layout)


@dataclass(frozen=True)
class _Rows:
    """The gradient and the result, as `[L, M, N]` and `[L, M, K]`."""

    grad: Tensor
    out: Tensor

    def sizes(self) -> tuple[int, ...]:
        """L, M, N and K."""
        return *self.grad.shape, self.out.shape[-1]

    def scratch_per_row(self, n: int, k: int) -> int:
        return 0

    def read(self, slices: slice, tokens: slice, rows: slice) -> Tensor:
        return self.grad[slices, tokens, rows]

    def write(self, where: tuple[slice, slice, slice], sums: Tensor, scale: Tensor | None) -> None:
        if scale is None:
            self.out[where] = sums
        elif sums.is_cpu:
            self.out[where] = sums.mul_(scale)
        else:
            # One pass over the sums. On a CPU this form would allocate a second copy of them.
            torch.mul(sums, scale, out=self.out[where])


@dataclass(frozen=True)
class _GatheredRows(_Rows):
    """The same from `[T, N]` and `[T + 1, K]`, by `[L, M]` row numbers."""

    sources: Tensor
    targets: Tensor

    def sizes(self) -> tuple[int, ...]:
        return *self.sources.shape, self.grad.shape[-1], self.out.shape[-1]

    def scratch_per_row(self, n: int, k: int) -> int:
        return n * self.grad.itemsize + k * self.out.itemsize

    def read(self, slices: slice, tokens: slice, rows: slice) -> Tensor:
        return self.grad[self.sources[slices, tokens], rows]

    def write(self, where: tuple[slice, slice, slice], sums: Tensor, scale: Tensor | None) -> None:
        slices, tokens, columns = where
        sums = sums if scale is None else sums.mul_(scale)
        self.out[self.targets[slices, tokens], columns] = sums.to(self.out.dtype)


@dataclass(frozen=True)
class _Arithmetic:
    """How to get exact products and float32 sums out of `torch.bmm`."""

    operand_dtype: torch.dtype
    terms: int  # the gradient is multiplied as a sum of so many

    @classmethod
    def choose(cls, device: torch.device, grad_dtype: torch.dtype) -> "_Arithmetic":
        if device.type != "cpu":
            return cls(torch.bfloat16, _BFLOAT16_TERMS[grad_dtype])
        # With another setting oneDNN may round its operands, which leaves bfloat16 values whole.
        is_exact = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
        return cls(torch.float32, 1 if is_exact else _BFLOAT16_TERMS[grad_dtype])

    def products(self, grad: Tensor, slab: Tensor) -> Iterator[Tensor]:
        for _ in range(self.terms - 1):
            leading = grad.bfloat16()
            yield self._multiply(leading, slab)
            grad = grad.float() - leading
        yield self._multiply(grad, slab)

    def _multiply(self, grad: Tensor, slab: Tensor) -> Tensor:
        if self.operand_dtype == torch.float32:
            return torch.bmm(grad.float(), slab)
        # Given a bfloat16 result, cuBLAS may also add partial sums in bfloat16.
        return torch.bmm(grad.bfloat16(), slab, out_dtype=torch.float32)


def _choose_tile(
    sizes: dict[str, int], data: _Rows, arithmetic: _Arithmetic, copies: int
) -> dict[str, int]:
    """`copies` is how many float32 copies of the gradient's tile are alive at once."""
    tile = dict(sizes)

    def scratch_bytes() -> float:
        m, n, k = tile["m"], tile["n"], tile["k"]
        # Some layouts need a copy of the codes and scales, at 9/16 of a byte for each weight.
        slab = n * k * (arithmetic.operand_dtype.itemsize + 9 / 16)
        sums = 1 if arithmetic.terms == 1 and n == sizes["n"] else 2
        row = 4 * sums * k + 4 * copies * n + data.scratch_per_row(n, k)
        return tile["slices"] * (slab + m * row)

    for name, least in _CUTS:
        while tile[name] > least and scratch_bytes() > _SCRATCH_BYTES:
            tile[name] = 2 ** ((tile[name] - 1).bit_length() - 1)
    return tile


def _spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _multiply(data: _Rows, weight: _Weight) -> None:
    # A scale for each row of w varies along the sum, so it must go on the gradient.
    scale = weight.global_scale
    row_scale, slice_scale = (
        (None, scale) if scale is None or scale.shape[2] == 1 else (scale, None)
    )
    grad_dtype = data.grad.dtype if row_scale is None else torch.float32
    arithmetic = _Arithmetic.choose(data.grad.device, grad_dtype)
    is_converted = row_scale is not None or grad_dtype != arithmetic.operand_dtype
    copies = 5 if arithmetic.terms > 1 else 2 * is_converted
    sizes = dict(zip(("slices", "m", "n", "k"), data.sizes(), strict=True))
    tile = _choose_tile(sizes, data, arithmetic, copies)
    spans = {name: _spans(size, tile[name]) for name, size in sizes.items()}

    def sum_over_n(slices: slice, tokens: slice, columns: slice) -> Tensor:
        total = None
        for rows in spans["n"]:
            part = data.read(slices, tokens, rows)
            if row_scale is not None:
                part = part * weight.pick(row_scale[:, :, rows], slices)
            slab = weight.slab(slices, rows, columns, arithmetic.operand_dtype)
            for term in arithmetic.products(part, slab):
                total = term if total is None else total.add_(term)
                del term
            del part, slab  # before the next are made
        assert total is not None
        return total

    # backward() may be called inside autocast, which would round the sums.
    with torch._C._DisableAutocast():
        for where in product(spans["slices"], spans["m"], spans["k"]):
            factor = None if slice_scale is None else weight.pick(slice_scale, where[0])
            data.write(where, sum_over_n(*where), factor)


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
    data = _Rows(
        grad.contiguous().view(slices, -1, w.shape[-2]), result.view(slices, -1, result.shape[-1])
    )
    _multiply(data, _read_weight(w, w_scale, w_global_scale, format, w_layout, w_scale_layout))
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
    weight = _read_weight(w, w_scale, w_global_scale, format)
    if _can_read(offsets):
        for group, (begin, end) in enumerate(pairwise(_groups.bounds(offsets, rows).tolist())):
            if begin < end:
                _multiply(_Rows(grad[None, begin:end], result[None, begin:end]), weight.only(group))
    else:
        # torch's grouped product would spare the padding, but it rounds its sums to bfloat16, and
        # on most GPUs it reads the offsets on the host.
        bands = _groups.cut_into_bands(offsets, rows)
        data = _GatheredRows(grad, result, bands.rows.clamp(max=rows - 1), bands.rows)
        _multiply(data, replace(weight, order=bands.groups))
    return result[:rows]


for _kernel in (_input_gradient, _grouped_input_gradient):
    _name = _kernel.__name__
    library.define(_name + torch.library.infer_schema(_kernel, mutates_args=()), tags=TAGS)
    library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp4::{_name}", _allocate, lib=library)
