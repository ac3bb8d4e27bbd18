"""`quant_method: fp8`, as DeepSeek and Qwen publish. It has no FP4, but can be quantised to it."""

from collections.abc import Iterator

from torch_fp4._checkpoints import fp8
from torch_fp4._checkpoints.convention import Convention, Settings


class PlainFp8(Convention):
    methods = ("fp8",)
    known_settings = (
        *("activation_scheme", "fmt", "scale_fmt", "weight_block_size"),
        *("ignored_layers", "modules_to_not_convert", "weight_per_tensor", "act_per_tensor"),
    )

    def _declares_fp4(self) -> bool:
        return False

    def _unsupported(self) -> Iterator[str]:
        return unsupported_blocks(self.settings, "weight_block_size")


def unsupported_blocks(settings: Settings, key: str) -> Iterator[str]:
    """Blocks of another size can have as many scales, so the tensors alone would not tell."""
    if (block := settings.get(key)) and tuple(block) not in (fp8.BLOCK, (1, 32)):
        yield f"{key} {block}"
