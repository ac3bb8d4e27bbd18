"""Guards the methods of other libraries that go wrong on a packed model without touching its bytes.

They judge a layer by its weight's shape or dtype, or look for a parameter that it lacks, and offer
no hook. Each is wrapped when a packed layer first meets its library, and behaves as before on
models that have none. Importing this imports none of the libraries.
"""

import sys

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from torch_fp4.integrations._guards import adapters, checkpoints, diffusion, vocabulary
from torch_fp4.integrations._guards.wrapping import holds_packed
from torch_fp4.nn._packed import PackedModule, on_unpickling


def _guard_base_classes() -> None:
    checkpoints.guard_checkpoints()
    vocabulary.guard_resizing()
    diffusion.guard_saving()


def _on_new_child(parent: Module, name: str, child: Module | None) -> None:
    if isinstance(child, PackedModule):
        _guard_base_classes()
        diffusion.guard_owner(parent)
    elif name == "model" and child is not None:
        # A PEFT tuner takes hold of its model just before it injects the adapter.
        tuner = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTuner", None)
        if tuner and isinstance(parent, tuner) and holds_packed(child):
            adapters.guard_tuners(tuner)


register_module_module_registration_hook(_on_new_child)
on_unpickling.append(_guard_base_classes)
