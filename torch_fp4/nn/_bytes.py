"""The types of a layer's codes and block scales, which stop code that takes them for numbers.

Both are uint8 tensors, and can be moved, sliced, compared, filled with bytes and given to the ops.
What they refuse is float arithmetic, by which merging, averaging and initialising go wrong.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_fp4._private_names.torch import (
    DisableTorchFunctionSubclass,
    OpOverload,
    OpOverloadPacket,
    len_torch_dispatch_stack,
    tree_leaves,
    tree_map_only,
)

# Operations whose uint8 result is still the layer's bytes. SWA divides the result of `sub`.
_KEEP_BYTES = {
    *("data", "detach", "clone", "contiguous", "to", "cpu", "cuda", "sub"),
    *("T", "mT", "t", "transpose", "permute", "reshape", "flatten", "__getitem__", "narrow"),
}
# These only describe the bytes, reinterpret them, or make a new tensor beside them.
_IGNORE_VALUES = {
    *("shape", "size", "stride", "numel", "device", "dtype", "data_ptr", "grad", "requires_grad"),
    *("view", "is_floating_point"),
    *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
# Code that casts its own factor to the weight's dtype gets here with integers alone.
_PRODUCTS = ("mul", "mul_", "matmul", "mm", "bmm", "linear", "einsum")
# A few units in the last place of a float32 near 255.
_ROUNDING_ERROR = 5e-5


class PackedBytesError(RuntimeError):
    def __str__(self) -> str:
        return (
            f"{self.args[0]}. The weight and weight_scale of a packed FP4 layer are uint8 bytes, "
            "not numbers, so they cannot be added to, averaged or initialised. "
            "torch_fp4.merge_adapter merges an adapter; for the rest, call dequantize_model "
            "first, or leave the layer in float with skip=. torch.ops.fp4.dequantize gives a "
            "weight's values, and .view(torch.uint8) its bytes"
        )


class Bytes(Tensor):
    """Block scales. The constructor makes a parameter, as accelerate expects of its type."""

    def __new__(cls, data: Tensor, requires_grad: bool = False, **attributes: Any) -> Any:
        if type(data := plain(data)) not in (Tensor, Parameter):
            return Parameter(data, requires_grad)
        parameter = Tensor._make_subclass(cls, data, requires_grad)
        vars(parameter).update(attributes, _is_param=True)
        return parameter

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        is_op = isinstance(func, OpOverload | OpOverloadPacket)
        # Another tensor type has rules of its own, and fake tensors refuse types unknown to them.
        has_other_type = not all(issubclass(each, Bytes) for each in types)
        if has_other_type or (is_op and len_torch_dispatch_stack()):
            args, kwargs = tree_map_only(Bytes, plain, (args, kwargs))
            return func(*args, **kwargs)
        with DisableTorchFunctionSubclass():
            return func(*args, **kwargs) if is_op else _checked(func, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied: Tensor = self.clone()
        vars(copied).update(vars(self))
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds torch's own types, so that it loads with `weights_only`."""
        return self._as_torch_type().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_torch_type())

    def _as_torch_type(self) -> Tensor:
        return Parameter(plain(self), False) if isinstance(self, Parameter) else plain(self)


class Codes(Bytes):
    """Floats made from codes keep this type, as they are no more a weight than the codes were.

    Those made from scales do not: an E8M0 scale is 2 to the power of its byte less 127.
    """


def plain(tensor: Tensor) -> Tensor:
    """The same memory, without the checks."""
    return Tensor._make_subclass(Tensor, tensor) if isinstance(tensor, Bytes) else tensor


def _name(func: Callable[..., Any]) -> str:
    name: str = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _checked(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = _name(func)
    if name in _IGNORE_VALUES or name.endswith("_like"):
        return func(*args, **kwargs)
    if getattr(func, "__module__", None) == "torch.nn.init" or name == "eye":
        raise PackedBytesError(f"{name} would initialise packed bytes")
    if name == "_foreach_addcdiv_" and not any(each.any() for each in args[1]):
        return args[0]  # a step of SWA between equal bytes, which torch cannot divide

    operands = tree_leaves((args, kwargs))
    if name in _PRODUCTS and _holds(operands, Codes) and sum(map(_is_factor, operands)) > 1:
        raise PackedBytesError(f"{name} would take packed codes for the values of a weight")
    if _writes_bytes(name, args, kwargs):
        if name == "copy_" and len(args) > 1 and _is_float(args[1]):
            args = (args[0], _whole_bytes(args[1]), *args[2:])
        elif any(_writes_floats(name, each) for each in operands):
            raise PackedBytesError(f"{name} would write floats into packed bytes")
    try:
        result = func(*args, **kwargs)
    except RuntimeError as error:
        if type(error) not in (RuntimeError, NotImplementedError):
            raise
        raise PackedBytesError(f"{name} failed on packed bytes: {error}") from error
    if type(result[0] if isinstance(result, tuple) and result else result) is not Tensor:
        return result
    return tree_map_only(Tensor, lambda each: _marked(name, each, operands), result)


def _holds(values: list[Any], kind: type[Bytes]) -> bool:
    return any(isinstance(each, kind) and each.dtype == torch.uint8 for each in values)


def _is_factor(value: object) -> bool:
    """A mask is none, as the code 0 is the value 0."""
    return isinstance(value, Tensor) and value.dim() > 0 and value.dtype != torch.bool


def _writes_bytes(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    is_in_place = name in ("__set__", "__setitem__") or (name[-1:] == "_" and name[-2:] != "__")
    return _holds(tree_leaves((args[:1] if is_in_place else (), kwargs.get("out"))), Bytes)


def _writes_floats(name: str, operand: object) -> bool:
    if isinstance(operand, Tensor):
        # `.data = ` keeps the bytes of an FP8 tensor, where a copy would convert its values.
        return operand.is_floating_point() and not (name == "__set__" and operand.itemsize == 1)
    return isinstance(operand, float) and operand != 0


def _whole_bytes(values: Tensor) -> Tensor:
    """An average of equal bytes can fall just short of them, and torch would round it down."""
    if values.itemsize == 1:
        raise PackedBytesError(f"copy_ would convert the values of a {values.dtype} tensor")
    nearest = values.round().clamp(0, 255)
    if not values.is_meta and not ((values - nearest).abs() <= _ROUNDING_ERROR).all():
        raise PackedBytesError("copy_ would write floats into packed bytes")
    return nearest


def _marked(name: str, result: Tensor, operands: list[Any]) -> Tensor:
    """The result as the type that it should have. Refuses one that takes codes for values."""
    codes = [each for each in operands if isinstance(each, Codes)]
    if result.is_floating_point() and codes:
        others = (each for each in operands if _is_float(each) and not isinstance(each, Codes))
        if any(each.dim() or each.requires_grad for each in others):
            raise PackedBytesError(f"{name} would take packed codes for the values of a weight")
        return result.as_subclass(Codes)
    if result.dtype == torch.uint8:
        if any(map(_is_float, codes)):
            raise PackedBytesError(f"{name} would turn arithmetic on packed codes into codes")
        if name in _KEEP_BYTES and isinstance(operands[0], Bytes):
            return result.as_subclass(type(operands[0]))
    return result
