"""Tensor and expert parallelism. Importing this lets the ops take DTensors.

`import torch_fp4` leaves it out, as DTensor is slow to import and some builds of torch lack it.
"""

from torch_fp4.parallel import _rules  # noqa: F401
from torch_fp4.parallel._experts import ExpertParallel
from torch_fp4.parallel._styles import ColwiseParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "ExpertParallel", "RowwiseParallel"]
