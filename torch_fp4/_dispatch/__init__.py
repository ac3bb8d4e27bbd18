"""What stands between an op and its native kernel. Importing this registers it."""

from torch_fp4._dispatch import autocast, experts, gradients, routes  # noqa: F401
