"""What checkpoints call the weights of a mixture of experts, whoever exported them."""

import re

# A layer for each of an expert's three matrices. Mixtral and its kin number them.
PARTS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
NUMBERED_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}
ONE_EXPERTS_LAYER = re.compile(r"(?P<owner>.+)\.\d+\.\w+")

# Or a stack for each projection of all the experts.
STACKS = {"gate_up": "gate_up_proj", "down": "down_proj"}


def is_stack(name: str) -> bool:
    owner, _, own_name = name.rpartition(".")
    return bool(owner) and own_name in STACKS.values()
