"""The formats, quantisation rules and layouts, written for clarity rather than speed.

Codes and scales are `uint8` throughout. A global scale is one element, or broadcasts to the rows.
"""

import math

import torch
from torch import Tensor

BLOCK_SIZE = {"nvfp4": 16, "mxfp4": 32}
NAN_SCALE = {"nvfp4": 0x7F, "mxfp4": 0xFF}
RULES = {"nvfp4": ("max",), "mxfp4": ("even", "floor", "rceil")}  # the default comes first
SCALE_LAYOUTS = {"nvfp4": ("row", "blocked"), "mxfp4": ("row", "blocked", "aiter")}


def _minifloat(bits: int, exponent_bits: int, mantissa_bits: int) -> float:
    negative, magnitude = divmod(bits, 2 ** (exponent_bits + mantissa_bits))
    exponent, mantissa = divmod(magnitude, 2**mantissa_bits)
    significand = (exponent > 0) + mantissa / 2**mantissa_bits
    value = math.ldexp(significand, max(exponent, 1) - (2 ** (exponent_bits - 1) - 1))
    return -value if negative else value


E2M1 = tuple(_minifloat(code, 2, 1) for code in range(16))
E4M3 = tuple(math.nan if byte & 0x7F == 0x7F else _minifloat(byte, 4, 3) for byte in range(256))
E8M0 = tuple(math.nan if byte == 0xFF else math.ldexp(1, byte - 127) for byte in range(256))


def _look_up(table: tuple[float, ...], index: Tensor) -> Tensor:
    return torch.tensor(table, dtype=torch.float64, device=index.device)[index.int()]


def decode_codes(codes: Tensor) -> Tensor:
    """`[..., K/2]` bytes as `[..., K]` float64 values, low nibble first."""
    return _look_up(E2M1, torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2))


def decode_scales(scale: Tensor, format: str) -> Tensor:
    """Scale bytes as float64 values."""
    return _look_up(E4M3 if format == "nvfp4" else E8M0, scale)


def per_row(global_scale: Tensor | None, like: Tensor) -> Tensor:
    """A global scale as a tensor that broadcasts to `like`, which is `[..., rows, K]`."""
    if global_scale is None:
        return torch.ones(1, device=like.device)
    return global_scale.reshape(1) if global_scale.numel() == 1 else global_scale.unsqueeze(-1)


def dequantize(
    codes: Tensor, scale: Tensor, format: str, global_scale: Tensor | None = None
) -> Tensor:
    """code * block scale * global scale, which float64 holds exactly. Scales are row-major."""
    blocks = decode_codes(codes).reshape(*scale.shape, BLOCK_SIZE[format])
    factors = decode_scales(scale, format) * per_row(global_scale, scale)
    return (blocks * factors.unsqueeze(-1)).flatten(-2)


def _nearest_even(magnitude: Tensor, values: tuple[float, ...]) -> Tensor:
    """The index of the nearest of the ascending `values`; a tie goes to the even index."""
    grid = torch.tensor(values, dtype=torch.float32, device=magnitude.device)
    midpoints = (grid[:-1] + grid[1:]) / 2
    magnitude = magnitude.contiguous()
    ties_down = torch.bucketize(magnitude, midpoints, out_int32=True)
    ties_up = torch.bucketize(magnitude, midpoints, out_int32=True, right=True)
    return torch.where(ties_down % 2 == 0, ties_down, ties_up).to(torch.uint8)


def encode_e2m1(value: Tensor) -> Tensor:
    """One code for each float32 value. It saturates, and zero keeps its sign."""
    return _nearest_even(value.abs(), E2M1[:8]) | value.signbit().to(torch.uint8) << 3


def encode_e4m3(value: Tensor) -> Tensor:
    """One byte for each float32 value. It saturates."""
    return _nearest_even(value.abs(), E4M3[:0x7F]) | value.signbit().to(torch.uint8) << 7


def _divide(dividend: Tensor, divisor: float) -> Tensor:
    # CUDA divides by a Python scalar through its reciprocal, which rounds twice.
    return dividend / torch.full_like(dividend, divisor)


def nvfp4_global_scale(x: Tensor) -> Tensor:
    """The largest finite magnitude over 6 * 448, or 1 where there is none above zero."""
    magnitudes = x.float().abs().nan_to_num(nan=0, posinf=0).flatten()
    largest = torch.cat([magnitudes, magnitudes.new_zeros(1)]).max()
    return torch.where(largest > 0, _divide(largest, 6 * 448), 1)


def _nvfp4_scale(largest: Tensor, global_scale: Tensor) -> Tensor:
    wanted = largest / (6 * global_scale)
    is_zero = (largest == 0) | (wanted == 0)
    return encode_e4m3(torch.where(is_zero, 1, wanted.clamp(min=2**-9)))


def _mxfp4_scale(largest: Tensor, global_scale: Tensor, rule: str) -> Tensor:
    largest = torch.where(largest == 0, 0, largest / global_scale)
    if rule == "rceil":
        exponent = (_divide(largest, 6).view(torch.int32) + 0x7FFFFF) >> 23
    else:
        rounding = 0x200000 if rule == "even" else 0
        exponent = (((largest.view(torch.int32) + rounding) >> 23) - 2).clamp(min=0)
    return torch.where(largest.isfinite(), exponent, NAN_SCALE["mxfp4"]).to(torch.uint8)


def quantize(
    x: Tensor, format: str, global_scale: Tensor | None = None, rule: str | None = None
) -> tuple[Tensor, Tensor]:
    """The codes and row-major scales of `fp4::quantize`. Every step is float32, in this order."""
    rule = rule or RULES[format][0]
    if rule not in RULES[format]:
        raise ValueError(f"rule must be one of {RULES[format]} for {format}, got {rule!r}")
    block_size = BLOCK_SIZE[format]
    blocks = x.float().unflatten(-1, (x.shape[-1] // block_size, block_size))
    largest = blocks.abs().amax(dim=-1)
    global_scale = per_row(global_scale, x)

    if format == "nvfp4":
        scale = _nvfp4_scale(largest, global_scale.abs())
    else:
        scale = _mxfp4_scale(largest, global_scale.abs(), rule)
    scale = torch.where(largest.isfinite() & ~global_scale.isnan(), scale, NAN_SCALE[format])

    divisor = (decode_scales(scale, format).float() * global_scale).unsqueeze(-1)
    # Zero stays zero even where the divisor is zero.
    divisor = torch.where(blocks == 0, torch.ones_like(divisor).copysign(divisor), divisor)
    codes = encode_e2m1(blocks / divisor)
    codes = codes.masked_fill((scale == NAN_SCALE[format]).unsqueeze(-1), 0).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scale


def _scatter_slices(source: Tensor, offset: Tensor, shape: tuple[int, int], fill: int) -> Tensor:
    """Puts element `[r, c]` of each slice at `offset[r, c]` of a filled slice of `shape`."""
    result = source.new_full((*source.shape[:-2], math.prod(shape)), fill)
    result[..., offset.flatten()] = source.flatten(-2)
    return result.reshape(*source.shape[:-2], *shape)


def _row_and_column(matrix: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(size, device=matrix.device) for size in matrix.shape[-2:])
    return rows.unsqueeze(-1), columns


def swizzle_scales(scale: Tensor, layout: str, padding: int = 0) -> Tensor:
    """Row-major `[..., rows, columns]` scales in `layout`, padded with the byte `padding`."""
    if layout == "row":
        return scale
    row_multiple, column_multiple = {"blocked": (128, 4), "aiter": (256, 8)}[layout]
    rows = math.ceil(scale.shape[-2] / row_multiple) * row_multiple
    columns = math.ceil(scale.shape[-1] / column_multiple) * column_multiple
    r, c = _row_and_column(scale)
    if layout == "blocked":
        tile = r // 128 * (columns // 4) + c // 4
        offset = tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    else:
        tile = r // 32 * (columns // 8) + c // 8
        offset = tile * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16
    return _scatter_slices(scale, offset, (rows, columns), padding)


def swizzle_codes(codes: Tensor, layout: str) -> Tensor:
    """Row-major `[..., N, K/2]` codes in `layout`. aiter's needs N % 16 == 0 and K % 64 == 0."""
    if layout == "row":
        return codes
    rows, row_bytes = codes.shape[-2:]
    if layout != "aiter" or rows % 16 or row_bytes % 32:
        raise ValueError(f"codes of shape {list(codes.shape)} have no {layout!r} layout")
    n, j = _row_and_column(codes)
    offset = n // 16 * 16 * row_bytes + j // 16 * 256 + n % 16 * 16 + j % 16
    return _scatter_slices(codes, offset, (rows, row_bytes), 0)


def assert_quantized(
    actual: tuple[Tensor, Tensor],
    x: Tensor,
    format: str,
    global_scale: Tensor | None = None,
    rule: str | None = None,
    scale_layout: str = "row",
) -> None:
    """Raises AssertionError unless `actual` holds the codes and scales of x. Padding is free."""
    codes, scale = quantize(x, format, global_scale, rule)
    is_data = swizzle_scales(torch.ones_like(scale), scale_layout).bool()
    scale = swizzle_scales(scale, scale_layout)
    if (actual[0].shape, actual[1].shape) != (codes.shape, scale.shape):
        raise AssertionError(f"the shapes are {list(actual[0].shape)} and {list(actual[1].shape)}")
    wrong_codes = int((actual[0] != codes).sum())
    wrong_scales = int(((actual[1] != scale) & is_data).sum())
    if wrong_codes or wrong_scales:
        raise AssertionError(f"{wrong_codes} code bytes and {wrong_scales} scale bytes are wrong")
