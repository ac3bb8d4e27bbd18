"""Adds an update to packed weights, in place, so that it survives on average.

Packed weights lie exactly on the format's values, and fine-tuning moves them by far less than the
gap to the next one, so rounding to nearest would undo it all. Here each goes to one of its two
neighbours at random, with odds that make the expected value the wanted one.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.nn import Module

from torch_fp4._checkpoints import fp8
from torch_fp4._formats import FORMATS
from torch_fp4._models.expansion import stored_expert
from torch_fp4._quantized import Quantized, nvfp4_global_scale
from torch_fp4.nn._experts import Projection
from torch_fp4.nn._fp8_linear import Fp8Linear
from torch_fp4.nn._linear import Linear
from torch_fp4.nn._rotation import rotations_of
from torch_fp4.nn._scaled_linear import ScaledLinear

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_E4M3_MAX = 448
# Half a step past the largest code. Up to here, clamping errs no more than rounding does.
_E2M1_REACH, _E4M3_REACH = 7, 464
# An update of this many scales (RMS over a block) carries weights past their neighbours by itself.
# Rounding to nearest then keeps it too, with half the squared error.
_LARGE_UPDATE = 0.5
_SLAB_VALUES = 2**22


# Only in this mode can weights that were made in it be written.
@torch.inference_mode()
def add_to_layer(layer: Module, update: Tensor) -> None:
    """`update` is float32, and adds to `matrix_of(layer)`."""
    if isinstance(layer, ScaledLinear):
        update = update / layer.pre_quant_scale
    for rotation in rotations_of(layer):
        update = rotation.taken_out_of(update)
    if isinstance(layer, Fp8Linear):
        _add_to_fp8(layer.fp8_weight(), update)
    else:
        assert isinstance(layer, Linear)
        _add_to_fp4(layer._quantized(), update)


@torch.inference_mode()
def add_to_expert(projection: Projection, expert: int, update: Tensor) -> None:
    _add_to_fp4(stored_expert(projection, expert), update)


def _add_to_fp4(weight: Quantized, update: Tensor) -> None:
    generator, global_scale = _generator_for(update), weight.global_scale
    held = Quantized(weight.codes, weight.scale, None, weight.format).dequantize()
    wanted = held + (update if global_scale is None else update / global_scale.reshape(-1, 1))
    # Siblings may share the global scale, so it changes only if no block scale could do instead.
    if global_scale is not None and (wanted.abs() > _E2M1_REACH * _E4M3_MAX).any():
        growth = nvfp4_global_scale(wanted, "search")
        global_scale.mul_(growth)
        wanted /= growth
    for rows in _slabs(wanted):
        slab = Quantized(weight.codes[rows], weight.scale[rows], None, weight.format)
        _round_blocks(slab, held[rows], wanted[rows], generator)


def _round_blocks(weight: Quantized, held: Tensor, wanted: Tensor, generator: Generator) -> None:
    """A block keeps its scale, unless it has moved far or outgrown it. Then it starts afresh."""
    format = FORMATS[weight.format]
    fresh_codes, fresh_scale = torch.ops.fp4.quantize(wanted, format.name, rule="search")
    held, wanted = (each.unflatten(1, (-1, format.block_size)) for each in (held, wanted))
    scale = weight.scale.view(format.scale_dtype).float().unsqueeze(-1)
    has_moved_far = (wanted - held).square().mean(-1, keepdim=True).sqrt() > _LARGE_UPDATE * scale
    is_fresh = has_moved_far | (wanted.abs().amax(-1, keepdim=True) > _E2M1_REACH * scale)

    magnitudes = wanted.new_tensor(_E2M1)
    nibbles = _round_at_random((wanted / scale).nan_to_num_(), magnitudes, 0x8, generator)
    codes = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    weight.codes.copy_(torch.where(is_fresh, fresh_codes.view_as(codes), codes).flatten(1))
    weight.scale.copy_(torch.where(is_fresh.squeeze(-1), fresh_scale, weight.scale))


def _add_to_fp8(weight: fp8.Fp8Weight, update: Tensor) -> None:
    generator, wanted = _generator_for(update), weight.dequantize() + update
    _widen_fp8_scales(weight, wanted)
    ones = torch.ones_like(wanted, dtype=torch.float8_e4m3fn).view(torch.uint8)
    in_scales = (wanted / weight._replace(codes=ones).dequantize()).nan_to_num_()
    codes = torch.arange(0x7F, dtype=torch.uint8, device=update.device)
    magnitudes = codes.view(torch.float8_e4m3fn).float()
    for rows in _slabs(wanted):
        weight.codes[rows] = _round_at_random(in_scales[rows], magnitudes, 0x80, generator)


def _widen_fp8_scales(weight: fp8.Fp8Weight, wanted: Tensor) -> None:
    rows, columns = wanted.shape
    regions = {fp8.PER_TENSOR: (rows, columns), fp8.PER_CHANNEL: (1, columns), **fp8._BLOCKS}
    height, width = regions[weight.format]
    padded = F.pad(wanted.abs(), (0, -columns % width, 0, -rows % height))
    largest = padded.view(-1, height, padded.shape[1] // width, width).amax((1, 3))
    largest, scale = largest.view_as(weight.scale), weight.scale
    needed = largest / _E4M3_MAX
    if weight.format == fp8.MXFP8:
        scale, needed = scale.view(torch.float8_e8m0fnu), needed.log2().ceil().exp2()
    scale.copy_(torch.where(largest > _E4M3_REACH * scale.float(), needed, scale.float()))


def _round_at_random(values: Tensor, magnitudes: Tensor, sign: int, generator: Generator) -> Tensor:
    """uint8 codes. `magnitudes` is indexed by code, and `sign` is the bit that negates one."""
    sizes = values.abs()
    below = torch.bucketize(sizes, magnitudes[1:-1], right=True)
    odds = (sizes - magnitudes[below]) / magnitudes.diff()[below]
    goes_up = torch.rand(values.shape, generator=generator, device=values.device) < odds
    return (below + goes_up + sign * values.signbit()).to(torch.uint8)


def _generator_for(update: Tensor) -> Generator:
    """Seeded by the update: a merge is repeatable, and the next one does not repeat its draws."""
    return Generator(update.device).manual_seed(int(update.view(torch.int32).sum()))


def _slabs(matrix: Tensor) -> Iterator[slice]:
    step = max(_SLAB_VALUES // max(matrix.shape[1], 1), 1)
    return (slice(start, start + step) for start in range(0, len(matrix), step))
