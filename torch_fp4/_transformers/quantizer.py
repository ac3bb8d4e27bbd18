from torch_fp4.integrations._transformers.config import Request
from torch_fp4.integrations._transformers.quantizer import Quantizer

__all__ = ["Quantizer", "Request"]
