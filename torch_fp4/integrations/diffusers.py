"""Importing this makes diffusers load FP4 checkpoints packed, and leaves others as they were.

It holds for every `from_pretrained` and `from_single_file` from then on, a pipeline's too.
"""

from torch_fp4.integrations._diffusers import switch
from torch_fp4.integrations._diffusers.config import Fp4Config

__all__ = ["Fp4Config"]

switch.turn_on()
