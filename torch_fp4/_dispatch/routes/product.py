"""A checked W4A4 product, reshaped into the slices of matrices that vendors' libraries take."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_fp4 import layouts
from torch_fp4._formats import Format, ScaleLayout

_ALIGNMENT_BYTES = 16
_MAX_SIDE_STREAMS = 32  # the size of torch's pool


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT_BYTES == 0


def _dense_bytes(tensor: Tensor, *shape: int) -> Tensor:
    data = tensor.view(torch.uint8)
    if not is_dense(data):
        data = data.clone(memory_format=torch.contiguous_format)
    # Flattened first, since a dimension of one may have any stride and libraries read it.
    return data.view(-1).view(shape)


@dataclass(frozen=True)
class Product:
    """The op's arguments. x is to be quantised if it has no scales."""

    x: Tensor
    w: Tensor
    w_scale: Tensor
    x_scale: Tensor | None
    w_global_scale: Tensor | None
    x_global_scale: Tensor | None
    bias: Tensor | None
    out: Tensor
    format: Format
    w_scale_layout: ScaleLayout
    x_scale_layout: ScaleLayout
    streams: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """L, M and N."""
        slices, n = self.w.shape[:-2].numel(), self.w.shape[-2]
        return slices, self.out.numel() // (slices * n), n

    def operands(self, layout: ScaleLayout) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The codes of x and w, then their scales in `layout`: typed, dense and with L first."""
        slices, m, n = self.shape
        if self.x_scale is None:
            x, x_scale = torch.ops.fp4.quantize(
                self.x.reshape(slices, m, -1),
                self.format.name,
                self.per_row(self.x_global_scale, self.x),
                scale_layout=layout.name,
            )
        else:
            x = _dense_bytes(self.x, slices, m, -1)
            x_scale = self._laid_out(self.x_scale, m, self.x_scale_layout, layout)
        w = _dense_bytes(self.w, slices, n, -1)
        w_scale = self._laid_out(self.w_scale, n, self.w_scale_layout, layout)
        codes, scales = torch.float4_e2m1fn_x2, self.format.scale_dtype
        return x.view(codes), w.view(codes), x_scale.view(scales), w_scale.view(scales)

    def per_row(self, global_scale: Tensor | None, operand: Tensor) -> Tensor | None:
        """A global scale as `[L, rows]`, or `[1, 1]` if it has one element."""
        if global_scale is None:
            return None
        if global_scale.numel() == 1:
            return global_scale.reshape(1, 1)
        return global_scale.expand(operand.shape[:-1]).reshape(self.shape[0], -1)

    def for_each_slice(self, multiply: Callable[[int], object]) -> None:
        """Side streams are joined before this returns, so no tensor has to be told of them."""
        slices = self.shape[0]
        count = min(self.streams, slices, _MAX_SIDE_STREAMS) if self.out.is_cuda else 0
        if count == 0:
            for index in range(slices):
                multiply(index)
            return
        main = torch.cuda.current_stream(self.out.device)
        sides = [torch.cuda.Stream(self.out.device) for _ in range(count)]
        for side in sides:
            side.wait_stream(main)
        try:
            for index in range(slices):
                with torch.cuda.stream(sides[index % count]):
                    multiply(index)
        finally:
            for side in sides:
                main.wait_stream(side)

    def _laid_out(
        self, scale: Tensor, rows: int, given: ScaleLayout, wanted: ScaleLayout
    ) -> Tensor:
        slices, columns = self.shape[0], 2 * self.w.shape[-1] // self.format.block_size
        padded = wanted.padded(rows, columns)
        # Padding rows reach no result. Padding columns are multiplied in, and may hold NaN.
        if given is not wanted or padded[1] != columns:
            scale = layouts.from_row(layouts.to_row(scale, given.name, rows, columns), wanted.name)
        return _dense_bytes(scale, slices, *padded)
