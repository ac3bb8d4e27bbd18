"""gpt-oss's own format: stacks of experts in MXFP4, each row split into its blocks."""

from typing import Any

from torch import Tensor

from torch_fp4._checkpoints import scales
from torch_fp4._checkpoints.convention import Convention
from torch_fp4._checkpoints.experts import is_stack
from torch_fp4._checkpoints.layers import PackedLayer, PackedStack
from torch_fp4._checkpoints.stored import SCALE_DTYPES, Stored, take_scale
from torch_fp4._formats import MXFP4

CODES, SCALE = "_blocks", "_scales"


class GptOss(Convention):
    methods = ("mxfp4",)
    known_settings = ("modules_to_not_convert", "dequantize")

    def take_layers(self, tensors: dict[str, Stored]) -> dict[str, PackedLayer | PackedStack]:
        weights = [name.removesuffix(CODES) for name in tensors if name.endswith(CODES)]
        return {weight: _take_stack(tensors, weight) for weight in weights if is_stack(weight)}

    def _declares_fp4(self) -> bool:
        return True


def _take_stack(tensors: dict[str, Stored], weight: str) -> PackedStack:
    codes = tensors.pop(weight + CODES)
    scale = take_scale(tensors, weight + SCALE, codes)
    # The header of a 4-bit tensor counts elements, not bytes.
    if (codes.dtype, codes.shape[3:]) not in (("U8", (16,)), ("F4", (32,))):
        raise ValueError(f"{codes} must be U8 [experts, rows, blocks, 16], got {codes.header}")
    if scale.shape != codes.shape[:3] or scale.dtype not in SCALE_DTYPES[MXFP4.name]:
        raise ValueError(f"{scale} must be U8 {list(codes.shape[:3])}, got {scale.header}")
    return PackedStack(MXFP4, codes, scale)


def tensors_of(stack: str, codes: Tensor, scale: Tensor) -> dict[str, Tensor]:
    scales.check_block_scales(stack + SCALE, scale, MXFP4.name)
    return {stack + CODES: codes.unflatten(-1, (-1, MXFP4.block_size // 2)), stack + SCALE: scale}


def settings_of(float_modules: list[str]) -> dict[str, Any]:
    return {"quant_method": GptOss.methods[0], "modules_to_not_convert": float_modules}
