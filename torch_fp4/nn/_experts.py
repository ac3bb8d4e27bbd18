"""`Experts`: the gated MLPs of a mixture of experts, with frozen 4-bit weights."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Module

from torch_fp4 import _checks
from torch_fp4._dispatch.experts.routing import route
from torch_fp4._formats import FLOAT_DTYPES
from torch_fp4._quantized import Quantized, quantize
from torch_fp4.nn._call import call_op
from torch_fp4.nn._float_experts import Activation, FloatExperts, Form, name_in_op
from torch_fp4.nn._packed import Device, PackedModule, check_features, check_finite
from torch_fp4.nn._precision import WithPrecision, keywords
from torch_fp4.nn._saved_form import restore_experts

_logger = logging.getLogger("torch_fp4")
_ALL = slice(None)
_PLAIN_GATE = {"interleaved": False, "alpha": 1.0, "limit": None, "up_shift": 0.0}


class Operands(NamedTuple):
    weight: Tensor
    weight_scale: Tensor
    weight_global_scale: Tensor | None
    bias: Tensor | None


class ExpertShare(Protocol):
    """Which experts a rank holds, and how the ranks' weighted sums become one."""

    @property
    def held(self) -> range: ...

    def add_ranks(
        self, own_sum: Callable[..., Tensor], x: Tensor, index: Tensor, weights: Tensor
    ) -> Tensor: ...


class Projection(PackedModule):
    """One projection of every expert. Global scales are per row, so any form loads in place."""

    bias: Tensor | None
    _is_split = False
    _precision = "exact"  # the `Experts` that holds it sets this

    def __init__(
        self,
        shape: tuple[int, int, int],
        bias: bool,
        format: str,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.format = format
        self._allocate(shape, shape[:2], bias, device, dtype)

    def forward(self, x: Tensor, offsets: Tensor, **gate: Any) -> Tensor:
        """With the keywords of a gate, this is `grouped_swiglu`.

        Offloading brings a module's tensors in while it is called, and only then.
        """
        codes, scale, global_scale, bias = self.operands()
        product = torch.ops.fp4.grouped_swiglu if gate else torch.ops.fp4.grouped_gemm
        operands = x, codes, scale, offsets, global_scale, bias
        return call_op(product.default, operands, keywords(self.format, self._precision) | gate)

    def operands(self) -> Operands:
        """The plain tensors that this process holds."""
        if self._is_split:
            return Operands._make(
                None if each is None else each.to_local() for each in self._tensors()
            )
        return Operands(*self._tensors())

    @torch.no_grad()
    def store(self, where: tuple[int | slice, ...], weight: Quantized) -> None:
        codes, scale, global_scale, _ = self.operands()
        codes[where].copy_(weight.codes)
        scale[where].copy_(weight.scale)
        if global_scale is not None and weight.global_scale is not None:
            global_scale[where].copy_(weight.global_scale)

    def _fit_global_scale(self, name: str, global_scale: Tensor) -> Tensor:
        rows = self.weight.shape[:2]
        if global_scale.shape in ((), (rows[0], 1)):
            return global_scale.expand(rows).contiguous()
        return global_scale


class Experts(WithPrecision, Module):
    """Sends each token through its experts, and adds their results by the router's weights.

    An expert is `down(swiglu(gate_up(x)))`, with weights in "nvfp4" or "mxfp4". `interleaved`,
    `alpha`, `limit` and `up_shift` are those of `fp4::swiglu`. A new module holds zeros.

    `gate_up` and `down` each hold the state of an `nn.Linear` with a first dimension for the
    experts. `dtype` is that of the biases. `precision` is that of `fp4::experts`, and is an
    attribute, which may be set later.
    """

    _share: ExpertShare | None = None
    _is_gated = True

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        format: str,
        interleaved: bool = False,
        alpha: float = 1.0,
        limit: float | None = None,
        up_shift: float = 0.0,
        precision: str = "exact",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if num_experts < 0:
            raise ValueError(f"num_experts must not be negative, got {num_experts}")
        check_features("hidden_size", hidden_size, format)
        check_features("intermediate_size", intermediate_size, format)
        super().__init__()
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.format = format
        self.interleaved = interleaved
        self.alpha = alpha
        self.limit = limit
        self.up_shift = up_shift
        options = (bias, format, device, dtype)
        self.gate_up = Projection((num_experts, 2 * intermediate_size, hidden_size), *options)
        self.down = Projection((num_experts, hidden_size, intermediate_size), *options)
        self.precision = precision

    @classmethod
    def from_float(cls, experts: Module, format: str, *, rule: str | None = "search") -> "Experts":
        """Quantise an experts module of transformers, which is left as it was."""
        source = FloatExperts.of(experts)
        check_finite_experts("experts", source)
        return quantize_experts(source, format, rule, share_global_scales=False).train(
            experts.training
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes [tokens, hidden_size] and two of [tokens, k]. An index out of range adds zero."""
        inputs = hidden_states, top_k_index, top_k_weights
        self._check(*inputs)
        if self._share is None:
            return self._weighted_sum(*inputs, hidden_states.dtype)
        return self._share.add_ranks(self._weighted_sum, *inputs).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        names = ["num_experts", "hidden_size", "intermediate_size", "format"]
        names += [name for name, plain in _PLAIN_GATE.items() if getattr(self, name) != plain]
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return options + self._precision_repr()

    def _use_precision(self, precision: str) -> None:
        """The projections make their own calls under a hook, an adapter or offloading."""
        self._precision = precision
        for module in self.modules():
            if isinstance(module, Projection):
                module._precision = precision

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A state may come from a quantised model whose experts were left in float."""
        sizes = self.num_experts, self.hidden_size, self.intermediate_size
        if source := FloatExperts.take(state_dict, prefix, sizes, self._form()):
            name = prefix.removesuffix(".") or "experts"
            check_finite_experts(name, source)
            packed = quantize_experts(source, self.format, "search", share_global_scales=True)
            state_dict.update(packed.state_dict(prefix=prefix))
            _logger.warning(
                "Quantised the float weights of %s to load them; "
                "quantize_model keeps them in float with skip='experts'",
                name,
            )
        restore_experts(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _gate(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PLAIN_GATE}

    def _activation(self) -> Activation | None:
        """That of a float module which is not SwiGLU."""
        # A module, or else a function. A failed `getattr` would take microseconds.
        return self._modules.get("act_fn", self.__dict__.get("act_fn"))

    def _form(self) -> Form:
        return Form(self._gate(), self._activation(), self._is_gated)

    def _held(self) -> range:
        """The experts whose weights this process holds."""
        return range(self.num_experts) if self._share is None else self._share.held

    def _parts(self) -> dict[str, tuple[Projection, slice]]:
        """Where an expert's three matrices are: in which projection, and in which of its rows."""
        if not self._is_gated:
            return {"up": (self.gate_up, _ALL), "down": (self.down, _ALL)}
        half = self.intermediate_size
        gate, up = slice(half), slice(half, None)
        if self.interleaved:
            gate, up = slice(0, None, 2), slice(1, None, 2)
        return {"gate": (self.gate_up, gate), "up": (self.gate_up, up), "down": (self.down, _ALL)}

    def _check(self, x: Tensor, index: Tensor, weights: Tensor) -> None:
        _checks.check_float("hidden_states", x.dtype)
        if x.dim() != 2 or x.shape[1] != self.hidden_size:
            raise ValueError(
                f"hidden_states must be [tokens, {self.hidden_size}], got {list(x.shape)}"
            )
        if index.dim() != 2 or index.shape[0] != x.shape[0]:
            raise ValueError(f"top_k_index must be [{x.shape[0]}, k], got {list(index.shape)}")
        if index.is_floating_point() or index.dtype == torch.bool:
            raise ValueError(
                f"top_k_index must hold integers, got {_checks.dtype_name(index.dtype)}"
            )
        if weights.shape != index.shape:
            raise ValueError(
                f"top_k_weights must be {list(index.shape)} as top_k_index is, "
                f"got {list(weights.shape)}"
            )

    def _weighted_sum(
        self, x: Tensor, index: Tensor, weights: Tensor, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Over the experts that this process holds, which `index` counts from 0."""
        gate_up, down = self.gate_up, self.down
        options = self._options_of_op()
        if options is None or not (_can_bypass(gate_up, x) and _can_bypass(down, x)):
            routing = route(index, len(self._held()))
            rows = self._mlps(routing.dispatch(x), routing.offsets)
            return routing.combine(rows, weights).to(dtype)
        index = index if index.dtype in (torch.int32, torch.int64) else index.long()
        weights = weights if weights.dtype in FLOAT_DTYPES else weights.float()
        first, second = gate_up.operands(), down.operands()
        tensors = (
            x,
            index,
            weights,
            *first[:2],
            *second[:2],
            first[2],
            second[2],
            first[3],
            second[3],
        )
        options |= {**keywords(self.format, self._precision), "out_dtype": dtype}
        return call_op(torch.ops.fp4.experts.default, tensors, options)

    def _options_of_op(self) -> dict[str, Any] | None:
        """The keywords of `fp4::experts` for the activation, if that op has it."""
        if (activation := self._activation()) is None:
            return self._gate()
        name = name_in_op(activation, self._is_gated)
        return None if name is None else {"activation": name}

    def _mlps(self, rows: Tensor, offsets: Tensor) -> Tensor:
        if (activation := self._activation()) is None:
            hidden = self.gate_up(rows, offsets, **self._gate())
        elif self._is_gated:
            gate, up = self.gate_up(rows, offsets).chunk(2, dim=-1)
            hidden = activation(gate) * up
        else:
            hidden = activation(self.gate_up(rows, offsets))
        result: Tensor = self.down(hidden, offsets)
        return result


class EveryTokenExperts(Experts):
    """Called as Llama 4's are: with a copy of every token for each expert, already weighted."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        rows = hidden_states.reshape(-1, self.hidden_size)
        ends = torch.arange(1, self.num_experts + 1, dtype=torch.int32, device=rows.device)
        return self._mlps(rows, ends * (rows.shape[0] // self.num_experts))


def _can_bypass(projection: Module, x: Tensor) -> bool:
    """Adapters, hooks and offloading act only when a projection itself is called."""
    return (
        type(projection) is Projection
        and not (projection._forward_pre_hooks or projection._forward_hooks)
        and not (projection._backward_pre_hooks or projection._backward_hooks)
        and ("forward" not in projection.__dict__ or _is_only_dispatched(projection, x))
    )


def _is_only_dispatched(projection: Projection, x: Tensor) -> bool:
    """Whether its new `forward` is accelerate's, and has nothing to move."""
    is_resident = getattr(getattr(projection, "_hf_hook", None), "offload", None) is False
    return is_resident and projection.weight.device == x.device


def say_that_experts_are_weight_only(model: Module) -> None:
    if any(isinstance(module, Experts) for module in model.modules()):
        _logger.warning("quantize_x applies to the dense layers alone; experts are weight-only")


def check_finite_experts(name: str, source: FloatExperts) -> None:
    for projection, weight in source.weights.items():
        check_finite(f"{name}.{projection}_proj", weight)


def empty_like(source: FloatExperts, format: str, device: Device) -> Experts:
    has_bias = bool(source.biases)
    dtype = source.biases["down"].dtype if has_bias else None
    form, (count, hidden_size, intermediate_size) = source.form, source.sizes
    kind = EveryTokenExperts if form.takes_every_token else Experts
    experts = kind(*source.sizes, has_bias, format=format, device=device, dtype=dtype, **form.gate)
    if form.activation is not None:
        experts.act_fn = form.activation  # type: ignore[assignment]
    if not form.is_gated:
        shape = count, intermediate_size, hidden_size
        experts.gate_up = Projection(shape, has_bias, format, device, dtype)
        experts._is_gated = False
    return experts


@torch.no_grad()
def quantize_experts(
    source: FloatExperts, format: str, rule: str | None, share_global_scales: bool
) -> Experts:
    """Each expert gets a global scale for each of its matrices, or one for gate and up."""
    experts = empty_like(source, format, source.weights["down"].device)
    for name, weight in source.weights.items():
        projection = getattr(experts, name)
        parts = [rows for owner, rows in experts._parts().values() if owner is projection]
        for expert, matrix in enumerate(weight):
            for rows in [_ALL] if share_global_scales else parts:
                projection.store((expert, rows), quantize(matrix[rows], format, rule=rule))
        if (bias := source.biases.get(name)) is not None:
            projection.bias.copy_(bias).requires_grad_(bias.requires_grad)
    return experts
