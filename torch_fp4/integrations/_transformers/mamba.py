"""transformers' Mamba mixers, whose code looks inside their layers.

A Mamba-2 mixer, as in Nemotron, Bamba and Zamba 2, reads the weight of `out_proj` in one place: in
training mode, it first offers its whole computation to a fused kernel. Its other path calls the
layer and gives the same result, with gradients. Nothing else in a mixer depends on the mode, so one
with a packed `out_proj` always runs in eval mode.
"""

import copy
import inspect
from typing import Any

from torch.nn import Linear, Module

_FUSED_KERNEL = "mamba2_split_conv1d_scan_combined"


def mixer_above(model: Module, layer: str) -> Module | None:
    """The mixer whose `out_proj` this is, if any."""
    owner, _, own_name = layer.rpartition(".")
    kind = type(mixer := model.get_submodule(owner))
    if own_name != "out_proj" or not kind.__module__.startswith("transformers.models."):
        return None
    return mixer if _FUSED_KERNEL in inspect.unwrap(kind.forward).__code__.co_names else None


def leave_fused_kernel(mixer: Module, args: Any) -> None:
    """A forward pre-hook. An adapter within the mixer keeps its own mode."""
    mixer.training = False


def keep_float_path_of_dt_proj(model: Module) -> None:
    """Gives each mixer with a float `dt_proj` a config that does not say the model is quantised.

    Otherwise Jamba's and FalconMamba's call that layer and subtract its bias again, which loses
    bits, and fails if the call has sent an offloaded bias away.
    """
    for mixer in model.modules():
        config = vars(mixer).get("config")
        if type(mixer._modules.get("dt_proj")) is Linear and hasattr(config, "_is_quantized"):
            vars(mixer)["config"] = own = copy.copy(config)
            vars(own).pop("_is_quantized")
