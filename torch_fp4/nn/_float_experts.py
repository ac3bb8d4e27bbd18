"""Reads a float experts module of transformers: its weights, and which gate it applies."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

Activation = Callable[[Tensor], Tensor]

# transformers' activations that `fp4::experts` has, with a gate and without.
_NAMES_IN_OP = {
    ("GELUActivation", True): "geglu",
    ("GELUTanh", True): "geglu_tanh",
    ("NewGELUActivation", True): "geglu_tanh",
    ("ReLUSquaredActivation", False): "relu2",
}


def name_in_op(activation: Activation, is_gated: bool) -> str | None:
    kind = type(activation)
    is_known = kind.__module__ == "transformers.activations"
    return _NAMES_IN_OP.get((kind.__name__, is_gated)) if is_known else None


def _names(is_gated: bool) -> dict[str, str]:
    """transformers' names for the projections, by ours."""
    return {"gate_up": "gate_up_proj" if is_gated else "up_proj", "down": "down_proj"}


@dataclass(frozen=True)
class Form:
    """What experts compute between their projections, and how they are called."""

    gate: dict[str, Any]  # keywords of `fp4::swiglu`
    activation: Activation | None = None  # in place of SwiGLU
    is_gated: bool = True
    takes_every_token: bool = False  # as Llama 4's do, with the unchosen ones zeroed


@dataclass(frozen=True)
class FloatExperts:
    # Both by the names that `Experts` has for its projections.
    weights: dict[str, Tensor]  # [experts, out, in]
    biases: dict[str, Tensor]
    form: Form

    @classmethod
    def of(cls, module: Module) -> "FloatExperts":
        """Raises ValueError, with the reason, if `Experts` would compute something else."""
        kind = type(module).__name__
        is_llama4 = kind == "Llama4TextExperts"
        # transformers' decorator sets these, and vouches that the forward does what they describe.
        is_described = hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")
        if not is_llama4 and not (is_described and hasattr(type(module).forward, "__wrapped__")):
            raise ValueError(f"{kind} does not follow transformers' interface for experts")
        if getattr(module, "has_post_expert_norm", False):
            raise ValueError(f"{kind} normalises each expert's result")
        names = _names(getattr(module, "has_gate", True))
        state = module.state_dict(keep_vars=True)
        weights = {ours: state.pop(name).detach() for ours, name in names.items()}
        biases = {
            ours: state.pop(f"{name}_bias")
            for ours, name in names.items()
            if getattr(module, "has_bias", False)
        }
        if state:
            raise ValueError(f"{kind} has a {next(iter(state))} besides its projections")
        if (form := _form_of(module)) is None:
            raise ValueError(f"the gate of {kind} is neither SwiGLU nor a plain activation")
        if is_llama4 or module.is_transposed:
            weights = {name: weight.mT for name, weight in weights.items()}
        return cls(weights, biases, replace(form, takes_every_token=is_llama4))

    @classmethod
    def take(
        cls, state: dict[str, Any], prefix: str, sizes: tuple[int, int, int], form: Form
    ) -> "FloatExperts | None":
        """Moves them out of a state dict, if it has float experts of these sizes."""
        keys = {ours: prefix + name for ours, name in _names(form.is_gated).items()}
        found = [state.get(key) for key in keys.values()]
        floats = [each for each in found if isinstance(each, Tensor) and each.is_floating_point()]
        count, hidden, intermediate = sizes
        rows = 2 * intermediate if form.is_gated else intermediate
        shapes = [(count, rows, hidden), (count, hidden, intermediate)]
        # With a gate the two are never both square, and no family without one transposes them.
        is_transposed = [each.shape for each in floats] != shapes
        if is_transposed and [each.shape for each in floats] != [(e, k, n) for e, n, k in shapes]:
            return None
        weights = {ours: state.pop(key).detach() for ours, key in keys.items()}
        if is_transposed:
            weights = {ours: weight.mT for ours, weight in weights.items()}
        has_bias = all(f"{key}_bias" in state for key in keys.values())
        biases = {ours: state.pop(f"{key}_bias") for ours, key in keys.items() if has_bias}
        return cls(weights, biases, form)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of experts, the hidden size and the intermediate size."""
        experts, hidden_size, intermediate_size = self.weights["down"].shape
        return experts, hidden_size, intermediate_size


def _form_of(module: Any) -> Form | None:
    """Each family spells its gate in its own way, so the module is tried on a grid of values."""
    activation: Any = getattr(module, "act_fn", None)
    if not getattr(module, "has_gate", True):
        return Form({}, copy.deepcopy(activation), is_gated=False) if activation else None
    magnitudes = torch.logspace(-2, 5, 36, dtype=torch.float64, device="cpu")
    values = torch.cat([-magnitudes, magnitudes])
    gate, up = torch.cartesian_prod(values, values).T
    plain = activation and activation(gate.clone()) * up

    def settings(name: str) -> list[float]:
        found = (getattr(module, each, None) for each in (name, f"swiglu_{name}"))
        return [float(each) for each in found if isinstance(each, int | float) and each > 0]

    for interleaved in (False, True):
        both = torch.stack([gate, up], int(interleaved)).view(1, -1)
        actual = module._apply_gate(both) if hasattr(module, "_apply_gate") else plain
        matches = partial(torch.allclose, actual.double().flatten(), rtol=1e-5, atol=1e-12)
        candidates = ([1.0, *settings("alpha")], [math.inf, *settings("limit")], [0.0, 1.0])
        for alpha, limit, up_shift in itertools.product(*candidates):
            g, u = gate.clamp(max=limit), up.clamp(-limit, limit)
            if matches((u + up_shift) * g * torch.sigmoid(alpha * g)):
                bound = limit if limit < math.inf else None
                return Form(
                    {
                        "interleaved": interleaved,
                        "alpha": alpha,
                        "limit": bound,
                        "up_shift": up_shift,
                    }
                )
        if activation and not interleaved and matches(plain):
            return Form({}, copy.deepcopy(activation))
    return None
