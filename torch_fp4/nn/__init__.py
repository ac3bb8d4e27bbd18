"""Layers whose weights stay packed."""

from torch_fp4.nn._experts import Experts
from torch_fp4.nn._linear import Linear

__all__ = ["Experts", "Linear"]
