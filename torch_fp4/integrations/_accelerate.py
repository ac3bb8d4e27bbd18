"""Quantises a model that accelerate has dispatched or offloaded, and leaves it so."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from accelerate.hooks import AlignDevicesHook, attach_align_device_hook
from accelerate.utils import align_module_device
from torch.nn import Module

from torch_fp4._models.quantization import Placement, Recipe
from torch_fp4._models.selection import Selection


class Dispatched(Placement):
    """A packed module runs where the float one ran. Offloaded, it waits in the host's memory."""

    def select(self, model: Module, recipe: Recipe) -> Selection:
        # accelerate hooks a module by setting its `forward`, which would keep it in float.
        hooked = [each for each in model.modules() if isinstance(_hook_of(each), AlignDevicesHook)]
        forwards = {module: vars(module).pop("forward") for module in hooked}
        try:
            return recipe.select(model)
        finally:
            for module, forward in forwards.items():
                vars(module)["forward"] = forward

    @contextlib.contextmanager
    def at_hand(self, modules: Sequence[Module]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in modules:
                stack.enter_context(align_module_device(module))
                if any(each.is_meta for each in module.parameters()):
                    raise ValueError(
                        "model has weights that are offloaded with a whole block; quantise it "
                        "before offloading, or as it loads with Fp4Config"
                    )
            yield

    def inherit(self, packed: Module, original: Module) -> None:
        if hook := _hook_of(original):
            attach_align_device_hook(
                packed, hook.execution_device, hook.offload, skip_keys=hook.skip_keys
            )


def _hook_of(module: Module) -> Any:
    """`cpu_offload` and `disk_offload` wrap their one hook in a sequence."""
    hook = getattr(module, "_hf_hook", None)
    inner = list(getattr(hook, "hooks", ()))
    return inner[0] if len(inner) == 1 else hook
