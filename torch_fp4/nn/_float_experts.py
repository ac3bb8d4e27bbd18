"""Reads a float experts module of transformers: its weights, and which gate it applies."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

_PROJECTIONS = {"gate_up": "gate_up_proj", "down": "down_proj"}


@dataclass(frozen=True)
class FloatExperts:
    # Both by the names that `Experts` has for its projections.
    weights: dict[str, Tensor]  # [experts, out, in]
    biases: dict[str, Tensor]
    gate: dict[str, Any]  # keywords of `fp4::swiglu`

    @classmethod
    def of(cls, module: Module) -> "FloatExperts":
        """Raises ValueError, with the reason, if `Experts` would compute something else."""
        kind = type(module).__name__
        # transformers' decorator sets these, and vouches that the forward does what they describe.
        is_described = hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")
        if not is_described or not hasattr(type(module).forward, "__wrapped__"):
            raise ValueError(f"{kind} does not follow transformers' interface for experts")
        if not getattr(module, "has_gate", True):
            raise ValueError(f"{kind} has no gate")
        if getattr(module, "has_post_expert_norm", False):
            raise ValueError(f"{kind} normalises each expert's result")
        state = module.state_dict(keep_vars=True)
        weights = {ours: state.pop(name) for ours, name in _PROJECTIONS.items()}
        biases = {
            ours: state.pop(f"{name}_bias")
            for ours, name in _PROJECTIONS.items()
            if module.has_bias
        }
        if state:
            raise ValueError(f"{kind} has a {next(iter(state))} besides its projections")
        if (gate := _matching_gate(module)) is None:
            raise ValueError(f"the activation of {kind} is not SwiGLU")
        oriented = {
            name: weight.detach().mT if module.is_transposed else weight.detach()
            for name, weight in weights.items()
        }
        return cls(oriented, biases, gate)

    @classmethod
    def take(
        cls, state: dict[str, Any], prefix: str, sizes: tuple[int, int, int], gate: dict[str, Any]
    ) -> "FloatExperts | None":
        """Moves them out of a state dict, if it has float experts of these sizes."""
        keys = {ours: prefix + name for ours, name in _PROJECTIONS.items()}
        found = [state.get(key) for key in keys.values()]
        floats = [each for each in found if isinstance(each, Tensor) and each.is_floating_point()]
        count, hidden, intermediate = sizes
        shapes = [(count, 2 * intermediate, hidden), (count, hidden, intermediate)]
        # The two are never both square, so their shapes tell whether they are transposed.
        is_transposed = [each.shape for each in floats] != shapes
        if is_transposed and [each.shape for each in floats] != [(e, k, n) for e, n, k in shapes]:
            return None
        weights = {ours: state.pop(key).detach() for ours, key in keys.items()}
        if is_transposed:
            weights = {ours: weight.mT for ours, weight in weights.items()}
        has_bias = all(f"{key}_bias" in state for key in keys.values())
        biases = {ours: state.pop(f"{key}_bias") for ours, key in keys.items() if has_bias}
        return cls(weights, biases, gate)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of experts, the hidden size and the intermediate size."""
        experts, hidden_size, intermediate_size = self.weights["down"].shape
        return experts, hidden_size, intermediate_size


def _matching_gate(module: Any) -> dict[str, Any] | None:
    """Each family spells its gate in its own way, so the module is tried on a grid of values."""
    magnitudes = torch.logspace(-2, 5, 36, dtype=torch.float64, device="cpu")
    values = torch.cat([-magnitudes, magnitudes])
    gate, up = torch.cartesian_prod(values, values).T

    def settings(name: str) -> list[float]:
        found = (getattr(module, each, None) for each in (name, f"swiglu_{name}"))
        return [float(each) for each in found if isinstance(each, int | float) and each > 0]

    for interleaved in (False, True):
        actual = module._apply_gate(torch.stack([gate, up], int(interleaved)).view(1, -1))
        candidates = ([1.0, *settings("alpha")], [math.inf, *settings("limit")], [0.0, 1.0])
        for alpha, limit, up_shift in itertools.product(*candidates):
            g, u = gate.clamp(max=limit), up.clamp(-limit, limit)
            expected = (u + up_shift) * g * torch.sigmoid(alpha * g)
            if torch.allclose(actual.double().flatten(), expected, rtol=1e-5, atol=1e-12):
                return {
                    "interleaved": interleaved,
                    "alpha": alpha,
                    "limit": limit if limit < math.inf else None,
                    "up_shift": up_shift,
                }
    return None
