"""Matrix products with NVFP4 and MXFP4 weights. Importing this registers `torch.ops.fp4`."""

from torch_fp4 import _autocast, _autograd, contest, layouts, meta, ops  # noqa: F401
from torch_fp4._quantized import Quantized, quantize

__all__ = ["Quantized", "contest", "layouts", "quantize"]
__version__ = "0.1.0"
