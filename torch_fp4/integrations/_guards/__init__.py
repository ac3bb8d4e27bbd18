"""Guards the methods of other libraries that go wrong on a packed model without touching its bytes.

They judge a layer by its weight's shape or dtype, or look for a parameter that it lacks, and offer
no hook. Each is wrapped when a packed layer first meets its library, and behaves as before on
models that have none. Importing this imports none of the libraries.
"""

import importlib
import sys

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from torch_fp4.integrations._guards import checkpoints, diffusion, float_models, vocabulary
from torch_fp4.integrations._guards.wrapping import holds_packed
from torch_fp4.nn._packed import PackedModule, on_unpickling


def _guard_base_classes() -> None:
    checkpoints.guard_checkpoints()
    vocabulary.guard_resizing()
    diffusion.guard_base_classes()
    float_models.guard_models()


def _guard_peft() -> None:
    if "peft" in sys.modules:
        importlib.import_module("torch_fp4.integrations._peft")


def _on_new_child(parent: Module, name: str, child: Module | None) -> None:
    if isinstance(child, PackedModule):
        _guard_base_classes()
        diffusion.guard_owner(parent)
    # A PEFT tuner takes hold of its model just before it injects the adapter. An adapter that came
    # first gets a new base layer when the model is quantised.
    if name in ("model", "base_layer") and child is not None:
        is_pefts = any(each.__module__.startswith("peft.") for each in type(parent).__mro__)
        if is_pefts and holds_packed(child):
            _guard_peft()


register_module_module_registration_hook(_on_new_child)
on_unpickling += [_guard_base_classes, _guard_peft]
