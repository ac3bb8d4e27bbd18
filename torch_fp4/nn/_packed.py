"""The state of a module with a packed weight, which must survive casts and loading bit for bit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp4 import _checks
from torch_fp4._formats import FORMATS, NVFP4
from torch_fp4._private_names.torch import DisableTorchFunctionSubclass
from torch_fp4._quantized import Quantized
from torch_fp4.nn._bytes import Bytes, Codes, PackedBytesError, plain

Device = torch.device | str | int | None
_BYTE_TYPES = {"weight": Codes, "weight_scale": Bytes}

# Unpickling puts a layer into its model without torch's hook for a new child.
on_unpickling: list[Callable[[], None]] = []


def frozen(tensor: Tensor) -> Parameter:
    return Parameter(plain(tensor), requires_grad=False)


def check_features(name: str, size: int, format: str) -> None:
    block_size = _checks.parse_format(format).block_size
    if size < 0 or size % block_size:
        raise ValueError(f"{name} must be a multiple of {block_size} for {format}, got {size}")


def check_finite(name: str, weight: Tensor) -> None:
    if weight.numel() and not weight.is_meta and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"{name} must be finite to be quantised, got NaN or Inf in it")


class PackedModule(Module):
    format: str
    weight: Tensor
    weight_scale: Tensor
    weight_global_scale: Tensor | None
    # Without this, transformers' `post_init` would draw a random weight for the layer.
    _is_hf_initialized = True

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name in _BYTE_TYPES and isinstance(param, Tensor):
            # A loader may put a placeholder of any dtype on the meta device.
            if param.is_floating_point() and param.itemsize > 1 and not param.is_meta:
                raise PackedBytesError(f"{name} was given a {param.dtype} tensor")
        elif isinstance(param, Bytes):  # pruning and weight_norm move the weight aside
            raise PackedBytesError(f"packed bytes were to become the parameter {name}")
        super().register_parameter(name, param)
        self._guard_bytes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._guard_bytes()
        for notify in on_unpickling:
            notify()

    def _tensors(self) -> tuple[Any, Any, Any, Any]:
        """The codes, scales, global scale and bias. `Module.__getattr__` takes 0.5 us for each."""
        held = self._parameters
        try:
            global_scale = self._buffers["weight_global_scale"]
            return held["weight"], held["weight_scale"], global_scale, held["bias"]
        except KeyError:  # DataParallel's replicas and parametrisations keep them elsewhere
            return self.weight, self.weight_scale, self.weight_global_scale, self.bias

    def _quantized(self) -> Quantized:
        """A 4-bit weight, in ordinary tensors that share its memory."""
        codes, scale = plain(self.weight), plain(self.weight_scale)
        return Quantized(codes, scale, self.weight_global_scale, self.format)

    def _guard_bytes(self) -> None:
        for name, kind in _BYTE_TYPES.items():
            held = self._parameters.get(name)
            if type(held) is Parameter and held.dtype == torch.uint8:
                self._parameters[name] = kind(held, **vars(held))

    def _allocate(
        self,
        shape: tuple[int, ...],
        global_scale_shape: tuple[int, ...],
        bias: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        """`shape` is that of the weight's values."""
        if dtype is not None:
            _checks.check_float("dtype", dtype)
        *rows, k = shape

        def empty(*shape: int, dtype: torch.dtype | None = torch.uint8) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        # Parameters rather than buffers: DDP sends every buffer again at each step.
        self.weight = frozen(empty(*rows, k // 2))
        self.weight_scale = frozen(empty(*rows, k // FORMATS[self.format].block_size))
        self.register_parameter("bias", Parameter(empty(*rows, dtype=dtype)) if bias else None)
        self.register_buffer(
            "weight_global_scale",
            empty(*global_scale_shape, dtype=torch.float32) if self.format == NVFP4.name else None,
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.zero_()
        self.weight_scale.fill_(FORMATS[self.format].unit_scale)
        for global_scale in self.buffers(recurse=False):
            global_scale.fill_(1)
        if isinstance(self.bias, Tensor):
            self.bias.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        exact = [self.weight, self.weight_scale, *self.buffers()]

        def keeping_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype != tensor.dtype and any(tensor is each for each in exact):
                return tensor.to(result.device)
            return result

        with DisableTorchFunctionSubclass():
            super()._apply(keeping_dtype, recurse)
        self._guard_bytes()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in () if keep_vars else (prefix + name for name in _BYTE_TYPES):
            destination[key] = plain(destination[key])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        typed = {"weight": torch.float4_e2m1fn_x2, "weight_scale": FORMATS[self.format].scale_dtype}
        for name, dtype in typed.items():
            if isinstance(given := state_dict.get(prefix + name), Tensor):
                # torch would convert the values, where the bytes are meant.
                if given.dtype not in (torch.uint8, dtype):
                    raise ValueError(
                        f"{prefix}{name} must be uint8 or {_checks.dtype_name(dtype)}, "
                        f"got {_checks.dtype_name(given.dtype)}"
                    )
                state_dict[prefix + name] = given.view(torch.uint8)
        for name in self._buffers if self.format == NVFP4.name else ():
            if isinstance(given := state_dict.get(prefix + name), Tensor):
                state_dict[prefix + name] = self._fit_global_scale(name, given.float())
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _fit_global_scale(self, name: str, global_scale: Tensor) -> Tensor:
        """What to load into the buffer of this name. torch reports a shape that is still wrong."""
        return global_scale
