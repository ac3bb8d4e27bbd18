"""`Linear`: a linear layer with a frozen 4-bit weight."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_fp4 import _checks
from torch_fp4._formats import NVFP4, ROW
from torch_fp4._quantized import Quantized, nvfp4_global_scale, quantize
from torch_fp4.nn._call import call_op
from torch_fp4.nn._packed import Device, PackedModule, check_features, check_finite, frozen
from torch_fp4.nn._precision import WithPrecision, keywords
from torch_fp4.nn._saved_form import restore_weight

_GEMM = torch.ops.fp4.gemm.default


# PEFT and much other code recognise a linear layer by its base class.
class Linear(WithPrecision, PackedModule, torch.nn.Linear):
    """`y = x @ w.T + bias` with `w` in "nvfp4" or "mxfp4". A new layer holds zeros.

    `weight` (the codes) and `weight_scale` are frozen uint8 parameters. An NVFP4 layer also has
    float32 buffers that multiply: `weight_global_scale`, one in all or one per row, and
    `input_global_scale` if it was loaded with one. `dtype` is that of the bias; the result has the
    dtype of x.

    With `quantize_x`, x is rounded to the same format first (W4A4). An NVFP4 layer with no
    `input_global_scale` then takes one for each row of x. `precision` is that of `fp4::gemm`.
    Both are attributes, which may be set later.
    """

    input_global_scale: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: str,
        quantize_x: bool = False,
        precision: str = "exact",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_features("in_features", in_features, format)
        # The constructor of the base class would allocate a float weight.
        torch.nn.Module.__init__(self)
        self.in_features = in_features
        self.out_features = out_features
        self.format = format
        self.quantize_x = quantize_x
        self.precision = precision
        self._allocate((out_features, in_features), (), bias, device, dtype)
        self.register_buffer("input_global_scale", None)

    @classmethod
    def from_float(
        cls, linear: torch.nn.Module, format: str, *, rule: str | None = "search"
    ) -> "Linear":
        """Quantise a `torch.nn.Linear`, or transformers' `Conv1D`, which is left as it was."""
        weight = float_weight(linear)
        check_finite("linear.weight", weight)
        return replacement_for(linear, quantize(weight, format, rule=rule))

    @classmethod
    def from_quantized(cls, weight: Quantized, bias: Tensor | None = None) -> "Linear":
        """A layer that shares the memory of an [out, in] `Quantized`, and of `bias`."""
        _check_weight(weight)
        if bias is not None:
            _check_bias(bias, weight.codes)
            if not isinstance(bias, Parameter):
                bias = Parameter(bias.detach(), bias.requires_grad)
        global_scale = weight.global_scale
        if global_scale is not None:
            global_scale = global_scale.detach()
            if global_scale.numel() == 1:
                global_scale = global_scale.reshape(())
        elif weight.format == NVFP4.name:
            global_scale = weight.codes.new_ones((), dtype=torch.float32)
        codes, scale = (each.detach().view(torch.uint8) for each in (weight.codes, weight.scale))
        return assemble(Quantized(codes, scale, global_scale, weight.format), bias)

    def forward(self, input: Tensor) -> Tensor:
        return self._product(input, *self._tensors())

    def _product(
        self,
        input: Tensor,
        codes: Tensor,
        scale: Tensor,
        global_scale: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        if input.dtype is torch.uint8:
            raise ValueError(
                "input must be a float tensor, got uint8. If the model casts it to the dtype of "
                "this packed layer's weight, leave the layer in float with skip="
            )
        x_global_scale, options = None, keywords(self.format, self._precision)
        if self.quantize_x:
            options["quantize_x"] = True
            if self.format == NVFP4.name and (x_global_scale := self.input_global_scale) is None:
                # With one for the whole of x, a row's result would depend on its batch.
                x_global_scale = nvfp4_global_scale(input, dim=-1)
        operands = input, codes, scale, None, global_scale, x_global_scale, bias
        return call_op(_GEMM, operands, options)

    def extra_repr(self) -> str:
        options = f"format={self.format!r}, quantize_x={self.quantize_x}{self._precision_repr()}"
        return f"{super().extra_repr()}, {options}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        restore_weight(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _fit_global_scale(self, name: str, global_scale: Tensor) -> Tensor:
        """Keeps the buffer wherever it can hold the scale, as a CUDA graph has its address."""
        held = getattr(self, name)
        if global_scale.numel() == 1:
            global_scale = global_scale.reshape(()).expand(() if held is None else held.shape)
        elif name == "input_global_scale" or global_scale.shape != (self.out_features,):
            return global_scale
        if held is None or held.shape != global_scale.shape:
            setattr(self, name, self.weight.new_ones(global_scale.shape, dtype=torch.float32))
        return global_scale.contiguous()


def _check_weight(weight: Quantized) -> None:
    if not isinstance(weight, Quantized):
        raise TypeError(f"weight must be a Quantized, got {type(weight).__name__}")
    codes, global_scale = weight.codes, weight.global_scale
    tensors = {"weight.codes": codes, "weight.scale": weight.scale}
    if global_scale is not None:
        tensors["weight.global_scale"] = global_scale
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    format = _checks.parse_format(weight.format)
    _checks.check_codes("weight.codes", codes)
    if codes.dim() != 2:
        raise ValueError(f"weight.codes must be [out, in/2], got shape {list(codes.shape)}")
    scales = _checks.Scales("weight.scale", weight.scale, ROW, codes, 0)
    _checks.check_scales(format.name, "weight.codes", [scales])
    if format is not NVFP4 and global_scale is not None:
        raise ValueError(f"weight.global_scale must be None for {format.name}, got a tensor")
    _checks.check_global_scale("weight.global_scale", global_scale, codes.shape[:1])
    _checks.check_same_device("weight.codes", codes, tensors)


def _check_bias(bias: Tensor, codes: Tensor) -> None:
    if not isinstance(bias, Tensor):
        raise TypeError(f"bias must be a tensor or None, got {type(bias).__name__}")
    _checks.check_float("bias", bias.dtype)
    if bias.shape != codes.shape[:1]:
        raise ValueError(f"bias must have shape [{len(codes)}], got {list(bias.shape)}")
    _checks.check_same_device("weight.codes", codes, {"bias": bias})


def is_conv1d(module: torch.nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, which holds its weight transposed."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def float_weight(layer: torch.nn.Module) -> Tensor:
    """The [out, in] weight of a float linear layer."""
    if isinstance(layer, PackedModule):
        raise ValueError(f"linear must have a float weight, got one in {layer.format}")
    if isinstance(layer, torch.nn.Linear):
        return layer.weight.detach()
    if is_conv1d(layer):
        return layer.get_parameter("weight").detach().T
    raise TypeError(f"linear must be a torch.nn.Linear or a Conv1D, got {type(layer).__name__}")


def assemble(
    weight: Quantized,
    bias: Parameter | None,
    input_global_scale: Tensor | None = None,
    quantize_x: bool = False,
    precision: str = "exact",
) -> Linear:
    """A layer that holds these very tensors."""
    rows, row_bytes = weight.codes.shape
    layer = Linear(
        2 * row_bytes, rows, bias=False, format=weight.format, quantize_x=quantize_x, device="meta"
    )
    layer.weight, layer.weight_scale = frozen(weight.codes), frozen(weight.scale)
    layer.weight_global_scale, layer.input_global_scale = weight.global_scale, input_global_scale
    layer.register_parameter("bias", bias)
    layer.precision = precision
    return layer


def replacement_for(layer: torch.nn.Module, weight: Quantized) -> Linear:
    """A layer with this weight, and with the bias and the mode of a float layer."""
    bias = layer.bias
    copied = (
        Parameter(bias.detach().clone(), bias.requires_grad) if isinstance(bias, Tensor) else None
    )
    return assemble(weight, copied).train(layer.training)
