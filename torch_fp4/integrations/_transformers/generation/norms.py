"""RMS norms in one or two kernels each, where the modules of transformers take eight."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

_SHIFTED_NORMS = {"GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm"}  # store their weight less one
# The way from a model to its decoder's norms. It passes by a vision tower.
_HOLDERS_OF_NORMS = ("model", "language_model", "self_attn")


def norm_options(norm: Any) -> dict[str, Any]:
    eps = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    return {"eps": eps, "norm_shift": float(type(norm).__name__ in _SHIFTED_NORMS)}


def normalize(x: Tensor, norm: Any) -> Tensor:
    options = norm_options(norm)
    if not options["norm_shift"]:
        result = torch.rms_norm(x, norm.weight.shape, norm.weight, options["eps"])
    else:
        unit = torch.rms_norm(x, norm.weight.shape, None, options["eps"])
        result = torch.addcmul(unit, unit, norm.weight)
    return result.to(x.dtype)  # autocast may have widened it


def with_fused_norms(module: Any) -> Any:
    """A shallow copy whose norms call `normalize`. Other users of the module see no change."""
    view = copy.copy(module)
    # An instance's own attribute hides the child of that name, which stays registered.
    own = vars(view)
    for name, child in module.named_children():
        if name in ("norm", "q_norm", "k_norm") or name.endswith("_layernorm"):
            own[name] = copy.copy(child)
            own[name].forward = partial(normalize, norm=child)
        elif name == "layers":
            own[name] = [with_fused_norms(layer) for layer in child]
        elif name in _HOLDERS_OF_NORMS:
            own[name] = with_fused_norms(child)
    return view
