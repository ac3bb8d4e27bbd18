"""`quant_method: fp8`, as DeepSeek and Qwen publish. Most have no FP4, and can be quantised to it.

With `expert_dtype: fp4`, as in DeepSeek-V4, the experts are MXFP4 whose codes are typed as int8.
"""

from collections.abc import Iterator

from torch_fp4._checkpoints import fp8
from torch_fp4._checkpoints.convention import Convention, Settings
from torch_fp4._checkpoints.experts import ONE_EXPERTS_LAYER
from torch_fp4._checkpoints.layers import PackedLayer, PackedStack
from torch_fp4._checkpoints.stored import Stored

EXPERT_DTYPE = "expert_dtype"


class PlainFp8(Convention):
    methods = ("fp8",)
    known_settings = (
        *("activation_scheme", "fmt", "scale_fmt", "weight_block_size"),
        *("ignored_layers", "modules_to_not_convert", "weight_per_tensor", "act_per_tensor"),
        EXPERT_DTYPE,
    )
    codes = "weight"

    def take_layers(self, tensors: dict[str, Stored]) -> dict[str, PackedLayer | PackedStack]:
        if not self.is_fp4:
            return {}
        layers: dict[str, PackedLayer | PackedStack] = {}
        for codes in list(tensors.values()):
            is_packed = codes.own_name == self.codes and codes.dtype in ("I8", "F4")
            scales = (f"{codes.owner}.{each}" for each in fp8.SCALE_NAMES)
            scale = next((each for each in scales if each in tensors), None)
            if is_packed and scale and ONE_EXPERTS_LAYER.fullmatch(codes.owner):
                own = {codes.name: tensors.pop(codes.name)}
                own[f"{codes.owner}.weight_scale"] = tensors.pop(scale)
                layers[codes.owner] = self._take_layer(own, codes.owner)
        return layers

    def _declares_fp4(self) -> bool:
        return self.settings.get(EXPERT_DTYPE) == "fp4"

    def _unsupported(self) -> Iterator[str]:
        return unsupported_blocks(self.settings, "weight_block_size")


def unsupported_blocks(settings: Settings, key: str) -> Iterator[str]:
    """Blocks of another size can have as many scales, so the tensors alone would not tell."""
    if (block := settings.get(key)) and tuple(block) not in (fp8.BLOCK, (1, 32)):
        yield f"{key} {block}"
