"""Importing this makes transformers load FP4 checkpoints packed, and leaves others as they were.

It holds for every `from_pretrained` from then on, and so for `pipeline` and PEFT's `AutoPeftModel`.
"""

from torch_fp4.integrations._transformers import switch
from torch_fp4.integrations._transformers.config import Fp4Config

__all__ = ["Fp4Config"]

switch.turn_on()
