"""`grad @ w` in tiles that fit the scratch memory, with exact products and float32 sums."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from torch_fp4._dispatch.gradients.slabs import Weight
from torch_fp4._private_names.torch import DisableAutocast

# The promise is 64 MB, and allocators round sizes up.
_SCRATCH_BYTES = 60_000_000
# The order in which a tile gives up size, and how far. K goes early, as its slabs are independent,
# while those of N must be added up. 4096 x 1024 results still fill an H100's 132 multiprocessors.
# Powers of two from 1024 on cut no block, and no tile of any layout.
_CUTS = (("slices", 1), ("k", 1024), ("m", 4096), ("n", 1024), ("m", 1))
# So many bfloat16 numbers add up to one of each dtype.
_BFLOAT16_TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


@dataclass(frozen=True)
class Rows:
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
class GatheredRows(Rows):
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
            yield self._bmm(leading, slab)
            grad = grad.float() - leading
        yield self._bmm(grad, slab)

    def _bmm(self, grad: Tensor, slab: Tensor) -> Tensor:
        if self.operand_dtype == torch.float32:
            return torch.bmm(grad.float(), slab)
        # Given a bfloat16 result, cuBLAS may also add partial sums in bfloat16.
        return torch.bmm(grad.bfloat16(), slab, out_dtype=torch.float32)


def _choose_tile(
    sizes: dict[str, int], data: Rows, arithmetic: _Arithmetic, copies: int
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


def multiply(data: Rows, weight: Weight) -> None:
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
    with DisableAutocast():
        for where in product(spans["slices"], spans["m"], spans["k"]):
            factor = None if slice_scale is None else weight.pick(slice_scale, where[0])
            data.write(where, sum_over_n(*where), factor)
