"""Matrix products with NVFP4 and MXFP4 weights. Importing this registers `torch.ops.fp4`."""

from torch_fp4 import _dispatch, contest, layouts, meta, nn, ops  # noqa: F401
from torch_fp4._checkpoints.gguf_file import load_gguf
from torch_fp4._models.fusion import fuse_projections
from torch_fp4._native.batch_invariance import batch_invariant
from torch_fp4._quantized import Quantized, quantize
from torch_fp4._whole_models import (
    dequantize_model,
    from_pretrained,
    merge_adapter,
    prepare_for_generation,
    quantize_model,
    save_pretrained,
)
from torch_fp4.integrations import _guards  # noqa: F401

__all__ = [
    "Quantized",
    "batch_invariant",
    "contest",
    "dequantize_model",
    "from_pretrained",
    "fuse_projections",
    "layouts",
    "load_gguf",
    "merge_adapter",
    "nn",
    "prepare_for_generation",
    "quantize",
    "quantize_model",
    "save_pretrained",
]
__version__ = "0.1.0"
