"""The derivatives of the products in float x and in bias. Importing this registers them.

A forward pass works whatever requires a gradient. Asking for any other derivative raises.
"""

from torch_fp4._dispatch.gradients import dispatch  # noqa: F401
