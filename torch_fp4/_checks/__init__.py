"""The checks of csrc/binding/checks.cpp, in the same order and words, for tensors without data.

Sizes may be symbolic here. No check fixes the number of rows, so one graph serves them all.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_fp4._formats import (
    AITER,
    CODE_DTYPES,
    FLOAT_DTYPES,
    FORMATS,
    MXFP4,
    NVFP4,
    PRECISIONS,
    ROW,
    SCALE_LAYOUTS,
    Format,
    ScaleLayout,
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_choice(name: str, value: str, choices: Iterable[str], condition: str = "") -> None:
    if value not in choices:
        *others, last = (repr(choice) for choice in choices)
        listed = f"{', '.join(others)} or {last}" if others else last
        raise ValueError(f"{name} must be {listed}{condition}, got '{value}'")


def parse_format(text: str) -> Format:
    check_choice("format", text, FORMATS)
    return FORMATS[text]


def parse_scale_layout(name: str, text: str) -> ScaleLayout:
    check_choice(name, text, SCALE_LAYOUTS)
    return SCALE_LAYOUTS[text]


def check_precision(precision: str) -> None:
    check_choice("precision", precision, PRECISIONS)


def check_float(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"{name} must be bfloat16, float16 or float32, got {dtype_name(dtype)}")


def check_codes(name: str, codes: Tensor) -> None:
    if codes.dtype not in CODE_DTYPES:
        raise ValueError(f"{name} must be uint8 or float4_e2m1fn_x2, got {dtype_name(codes.dtype)}")


def check_not_scalar(name: str, tensor: Tensor) -> None:
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least 1 dimension, got shape []")


def check_same_device(name: str, first: Tensor, others: Mapping[str, Tensor | None]) -> None:
    for other_name, other in others.items():
        if other is not None and other.device != first.device:
            raise ValueError(
                f"{other_name} must be on the device of {name}, {first.device}, got {other.device}"
            )


def check_whole_blocks(name: str, k: int, format: Format) -> None:
    if k % format.block_size != 0:
        raise ValueError(
            f"{name} must have K a multiple of {format.block_size} for {format.name}, got K = {k}"
        )


def check_layout_serves(name: str, layout: ScaleLayout, format: Format) -> None:
    if layout is AITER and format is NVFP4:
        raise ValueError(f"{name}_layout must be 'row' or 'blocked' for nvfp4, got 'aiter'")


def check_tiles_contiguous(name: str, scale: Tensor) -> None:
    if not scale.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous in a tiled layout, "
            f"got shape {list(scale.shape)} with strides {list(scale.stride())}"
        )


def check_global_scale(name: str, global_scale: Tensor | None, rows: Sequence[int]) -> None:
    if global_scale is None:
        return
    if global_scale.dtype != torch.float32:
        raise ValueError(f"{name} must be float32, got {dtype_name(global_scale.dtype)}")
    broadcasts = global_scale.dim() == len(rows) and all(
        size == 1 or size == full for size, full in zip(global_scale.shape, rows, strict=True)
    )
    if not broadcasts and global_scale.numel() != 1:
        raise ValueError(
            f"{name} must have one element, or broadcast to {list(rows)} with as many dimensions, "
            f"got shape {list(global_scale.shape)}"
        )


def scale_shape(
    rows: Sequence[int], slice_dims: int, blocks: int, layout: ScaleLayout
) -> list[int]:
    """The shape in which scales are made. The first `slice_dims` of `rows` count slices."""
    if layout is ROW:
        return [*rows, blocks]
    return [*rows[:slice_dims], *layout.padded(math.prod(rows[slice_dims:]), blocks)]


@dataclass(frozen=True)
class Scales:
    """The block scales of some codes."""

    name: str
    tensor: Tensor
    layout: ScaleLayout
    codes: Tensor
    slice_dims: int

    def _shape(self, format: Format) -> list[int]:
        blocks = 2 * self.codes.shape[-1] // format.block_size
        return scale_shape(self.codes.shape[:-1], self.slice_dims, blocks, self.layout)

    def size_fits(self, format: Format) -> bool:
        if self.layout is ROW:
            return list(self.tensor.shape) == self._shape(format)
        return bool(self.tensor.numel() == math.prod(self._shape(format)))

    def size_error(self, *formats: Format) -> ValueError:
        expected = " or ".join(
            f"shape {self._shape(format)} for {format.name}"
            if self.layout is ROW
            else f"{math.prod(self._shape(format))} elements for {format.name}"
            for format in formats
        )
        return ValueError(f"{self.name} must have {expected}, got shape {list(self.tensor.shape)}")

    def format_of_dtype(self) -> Format | None:
        dtype = self.tensor.dtype
        format = next((each for each in FORMATS.values() if each.scale_dtype == dtype), None)
        if format is not None or dtype == torch.uint8:
            return format
        hint = (
            "; that type has another bias, so view it as uint8 if its bytes are NVFP4 scales, "
            "and convert it to float8_e4m3fn if its values are"
        )
        raise ValueError(
            f"{self.name} must be float8_e4m3fn, float8_e8m0fnu or uint8, got {dtype_name(dtype)}"
            + (hint if dtype == torch.float8_e4m3fnuz else "")
        )

    def check_fit(self, format: Format) -> None:
        tensor = self.tensor
        if self.format_of_dtype() not in (None, format):
            raise ValueError(
                f"{self.name} must be {dtype_name(format.scale_dtype)} or uint8 for {format.name}, "
                f"got {dtype_name(tensor.dtype)}"
            )
        check_layout_serves(self.name, self.layout, format)
        if not self.size_fits(format):
            raise self.size_error(format)
        if self.layout is not ROW:
            check_tiles_contiguous(self.name, tensor)


def _infer_format(all_scales: Sequence[Scales]) -> Format:
    first = all_scales[0]
    for scales in all_scales:
        if format := scales.format_of_dtype():
            return format
        if scales.layout is AITER:
            return MXFP4
    if 2 * first.codes.shape[-1] % MXFP4.block_size != 0:
        return NVFP4
    for scales in all_scales:
        fitting = [format for format in FORMATS.values() if scales.size_fits(format)]
        if len(fitting) == 1:
            return fitting[0]
        if not fitting:
            raise scales.size_error(*FORMATS.values())
    if first.codes.numel() == 0:
        return NVFP4  # either gives the same result
    raise ValueError(
        f"format must be given, as uint8 {first.name} of shape {list(first.tensor.shape)} "
        "fits both nvfp4 and mxfp4"
    )


def check_scales(given: str | None, codes_name: str, all_scales: Sequence[Scales]) -> Format:
    """Check the scales against the format given, or else the one they imply, and return it."""
    format = _infer_format(all_scales) if given is None else parse_format(given)
    check_whole_blocks(codes_name, 2 * all_scales[0].codes.shape[-1], format)
    for scales in all_scales:
        scales.check_fit(format)
    return format
