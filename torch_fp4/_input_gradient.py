"""`fp4::_input_gradient`: `grad @ w` for a packed w, expanded one slab at a time.

A slab holds code * block scale, which is exact in bfloat16. Global scales stay out of it and are
applied in float32. It is one op so that torch.compile neither unrolls the loops nor saves a slab.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from torch_fp4 import _checks, layouts
from torch_fp4._formats import Format, ScaleLayout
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
    format: Format
    is_shuffled: bool
    scale_layout: ScaleLayout

    def slab(self, slices: slice, rows: slice, columns: slice, dtype: torch.dtype) -> Tensor:
        codes = self.codes[slices, rows]
        if self.is_shuffled:
            row_tiles = codes.shape[1] // _AITER_TILE
            tiles = codes.reshape(len(codes), row_tiles, -1, _AITER_TILE, _AITER_TILE)
            tiles = tiles[:, :, _divided(columns, 2 * _AITER_TILE)]
            codes = tiles.transpose(2, 3).reshape(*codes.shape[:2], -1)
        else:
            codes = codes[:, :, _divided(columns, 2)]
        blocks = _divided(columns, self.format.block_size)
        scale = layouts._window(self.scale[slices], self.scale_layout, rows, blocks)
        values: Tensor = torch.ops.fp4.dequantize.default(
            codes, scale, format=self.format.name, scale_layout=self.scale_layout.name, dtype=dtype
        )
        return values


def _divided(span: slice, divisor: int) -> slice:
    return slice(span.start // divisor, span.stop // divisor)


def _read_weight(
    w: Tensor, w_scale: Tensor, format: str | None, w_layout: str, w_scale_layout: str
) -> _Weight:
    layout = _checks.parse_scale_layout("w_scale_layout", w_scale_layout)
    scales = _checks.Scales("w_scale", w_scale, layout, w, w.dim() - 2)
    found = _checks.check_scales(format, "w", [scales])
    codes = w.view(torch.uint8).reshape(-1, *w.shape[-2:])
    padded = layout.padded(w.shape[-2], 2 * w.shape[-1] // found.block_size)
    scale = w_scale.view(torch.uint8).reshape(-1, *padded)
    return _Weight(codes, scale, found, w_layout == "aiter", layout)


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


def _choose_tile(sizes: dict[str, int], arithmetic: _Arithmetic, copies: int) -> dict[str, int]:
    """`copies` is how many float32 copies of the gradient's tile are alive at once."""
    tile = dict(sizes)

    def scratch_bytes() -> float:
        m, n, k = tile["m"], tile["n"], tile["k"]
        # Some layouts need a copy of the codes and scales, at 9/16 of a byte for each weight.
        slab = n * k * (arithmetic.operand_dtype.itemsize + 9 / 16)
        sums = 1 if arithmetic.terms == 1 and n == sizes["n"] else 2
        return tile["slices"] * (slab + 4 * sums * m * k + 4 * copies * m * n)

    for name, least in _CUTS:
        while tile[name] > least and scratch_bytes() > _SCRATCH_BYTES:
            tile[name] = 2 ** ((tile[name] - 1).bit_length() - 1)
    return tile


def _spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _multiply_into(out: Tensor, grad: Tensor, weight: _Weight, global_scale: Tensor | None) -> None:
    """`out` is [L, M, K], `grad` is [L, M, N] and `global_scale` is [L, 1, 1] or [L, 1, N]."""
    # A scale for each row of w varies along the sum, so it must go on the gradient.
    row_scale = global_scale if global_scale is not None and global_scale.shape[2] > 1 else None
    arithmetic = _Arithmetic.choose(out.device, grad.dtype if row_scale is None else torch.float32)
    is_converted = row_scale is not None or grad.dtype != arithmetic.operand_dtype
    copies = 5 if arithmetic.terms > 1 else 2 * is_converted
    sizes = dict(zip(("slices", "m", "n", "k"), (*grad.shape, out.shape[2]), strict=True))
    tile = _choose_tile(sizes, arithmetic, copies)
    spans = {name: _spans(size, tile[name]) for name, size in sizes.items()}

    def sum_over_n(slices: slice, tokens: slice, columns: slice) -> Tensor:
        total = None
        for rows in spans["n"]:
            part = grad[slices, tokens, rows]
            if row_scale is not None:
                part = part * row_scale[slices, :, rows]
            slab = weight.slab(slices, rows, columns, arithmetic.operand_dtype)
            for term in arithmetic.products(part, slab):
                total = term if total is None else total.add_(term)
                del term
            del slab  # before the next is made
        assert total is not None
        return total

    for slices, tokens, columns in product(spans["slices"], spans["m"], spans["k"]):
        total, target = sum_over_n(slices, tokens, columns), out[slices, tokens, columns]
        if global_scale is None or row_scale is not None:
            target.copy_(total)
        elif out.is_cpu:
            target.copy_(total.mul_(global_scale[slices]))
        else:
            # One pass over the sums. On a CPU this form would allocate a second copy of them.
            torch.mul(total, global_scale[slices], out=target)
        del total


def _allocate(
    grad: Tensor, w: Tensor, *scales: Tensor | None, dtype: torch.dtype, **options: str | None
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
    slices, n = math.prod(w.shape[:-2]), w.shape[-2]
    if w_global_scale is not None:
        per_slice = w_global_scale.shape[-1] if w_global_scale.dim() else 1
        w_global_scale = w_global_scale.reshape(-1, 1, per_slice).expand(slices, 1, per_slice)
    # backward() may be called inside autocast, which would round the sums.
    with torch._C._DisableAutocast():
        _multiply_into(
            result.view(slices, -1, result.shape[-1]),
            grad.contiguous().view(slices, -1, n),
            _read_weight(w, w_scale, format, w_layout, w_scale_layout),
            w_global_scale,
        )
    return result


_schema = torch.library.infer_schema(_input_gradient, mutates_args=())
library.define(f"_input_gradient{_schema}", tags=TAGS)
library.impl("_input_gradient", _input_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("fp4::_input_gradient", _allocate, lib=library)
