"""How the ops run on DTensors.

`register_sharding` will not do: its cache ignores string arguments such as the layouts, and it
would have each rank add a rounded share of the bias and round its own part of a sum.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_fp4 import _checks
from torch_fp4._checks.product import ProductArguments
from torch_fp4._dispatch.gradients import groups
from torch_fp4._formats import ROW
from torch_fp4._private_names.torch import OpOverload, tree_map
from torch_fp4.ops import PRODUCTS, library
from torch_fp4.parallel._split import Arguments, Axes, Split, rounded


def _row_axes(tensor: Tensor, first: int = 0) -> Axes:
    return tuple(f"rows {dim}" for dim in range(first, tensor.dim() - 1))


def _split_product(arguments: Arguments, x: DTensor) -> tuple[Split, Axes, dict[str, Axes]]:
    """Also the axes of the rows of x, and of the weight's tensors."""
    w = arguments["w"]
    if "offsets" in arguments:
        # The offsets count the rows of all of x, so every rank takes them all.
        rows: Axes = (None,)
        w_axes: Axes = ("experts", "n", "k")
    else:
        batch = ("batch",) * (w.dim() - 2)
        rows, w_axes = (*batch, *_row_axes(x, len(batch))), (*batch, "n", "k")
    split = Split.of((w, w_axes), (x, (*rows, None)))
    split.check_layout(arguments, "w_layout", w_axes)
    split.check_layout(arguments, "w_scale_layout", w_axes)
    axes = {"w": w_axes, "w_scale": w_axes, "w_global_scale": w_axes[:-1], "offsets": (None,)}
    return split, rows, axes


def _check_gate(split: Split, product: ProductArguments) -> None:
    if "k" in split.axes:
        raise ValueError(
            f"w must not be split along K for {product.op}, as the gate needs whole sums"
        )
    if "n" in split.axes and not product.interleaved:
        raise ValueError(
            f"w must be interleaved to be split along N for {product.op}, "
            "or a gate and its up would be on different ranks"
        )
    if (rows := product.w.shape[-2]) % (2 * (ranks := split.ranks_along("n"))):
        raise ValueError(
            "w must be split along N into equal numbers of gate and up pairs, "
            f"got {rows} rows over {ranks} ranks"
        )


def _own_part(split: Split, op: OpOverload, local: Arguments, source: str) -> Tensor:
    """This rank's call. The rows of other ranks' experts come out as zeros."""
    if "experts" in split.axes:
        # The op's first group begins at row 0, and only the device knows where this rank's does.
        count = len(local[source])
        edges = groups.bounds(local["offsets"], count)
        start = split.share(edges[:-1], "experts")[:1].sum()
        offsets = (split.share(edges[1:], "experts") - start).int()
        row = torch.arange(count, device=edges.device)
        rotated = local | {source: local[source][(row + start) % count], "offsets": offsets}
        return cast(Tensor, op(**rotated))[(row - start) % count]
    return cast(Tensor, op(**local))


def _product(name: str, op: OpOverload, arguments: Arguments) -> Tensor:
    x, w = arguments["x"], arguments["w"]
    out_dtype = arguments.pop("out_dtype", None)
    product = ProductArguments(name, **arguments)
    format = product.check()
    dtype = product.result_dtype(out_dtype)
    split, rows, axes = _split_product(arguments, x)
    if product.is_gated:
        _check_gate(split, product)
    split.check_whole_blocks("w", 2 * w.shape[-1], format)
    if product.x_scale is not None:
        split.check_layout(arguments, "x_scale_layout", (*rows, "k"))
    axes |= {"x": (*rows, "k"), "x_scale": (*rows, "k"), "x_global_scale": rows}
    local = split.local(arguments, axes | {"bias": axes["w_global_scale"]})
    if not split.is_first_along("k"):
        local["bias"] = None
    local |= {"format": format.name, "out_dtype": torch.float32 if "k" in split.axes else dtype}
    part = _own_part(split, op, local, "x")
    return rounded(split.join(part, product.result_shape, (*rows, "n"), ("k", "experts")), dtype)


def _input_gradient(op: OpOverload, arguments: Arguments) -> Tensor:
    grad, dtype = arguments["grad"], arguments["dtype"]
    split, rows, axes = _split_product(arguments, grad)
    local = split.local(arguments, axes | {"grad": (*rows, "n")})
    if "n" in split.axes:
        local["dtype"] = torch.float32
    shape = [*grad.shape[:-1], 2 * arguments["w"].shape[-1]]
    part = _own_part(split, op, local, "grad")
    return rounded(split.join(part, shape, (*rows, "k"), ("n", "experts")), dtype)


def _sum_groups(op: OpOverload, arguments: Arguments) -> Tensor:
    values, axes = arguments["values"], (None, "n")
    split = Split.of((values, axes))
    sums = op(**split.local(arguments, {"values": axes, "offsets": (None,)}))
    return split.join(sums, (len(sums), values.shape[1]), axes)


def _convert(source: str, op: OpOverload, arguments: Arguments) -> Any:
    """`quantize` and `dequantize`, whose results are split as their `source` argument is."""
    tensor = arguments[source]
    shapes = op(**{name: _without_data(value) for name, value in arguments.items()})
    axes = (*_row_axes(tensor), "k")
    split = Split.of((tensor, axes))
    split.check_layout(arguments, "scale_layout", axes)
    if source == "x":
        split.check_whole_blocks(
            source, tensor.shape[-1], _checks.parse_format(arguments["format"])
        )
    elif "k" in split.axes:
        scales = _checks.Scales("scale", arguments["scale"], ROW, tensor, 0)
        format = _checks.check_scales(arguments.get("format"), source, [scales])
        split.check_whole_blocks(source, 2 * tensor.shape[-1], format)
    local = op(**split.local(arguments, {source: axes, "scale": axes, "global_scale": axes[:-1]}))
    return tree_map(lambda part, whole: split.join(part, whole.shape, axes), local, shapes)


def _without_data(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _check_one_mesh(arguments: Arguments) -> None:
    mesh = next(each.device_mesh for each in arguments.values() if isinstance(each, DTensor))
    for name, value in arguments.items():
        if isinstance(value, DTensor):
            if value.device_mesh != mesh:
                raise ValueError(f"{name} must be on {mesh} like the rest, got {value.device_mesh}")
        elif isinstance(value, Tensor) and not (
            name.endswith("global_scale") and value.numel() == 1
        ):
            raise ValueError(f"{name} must be a DTensor as other operands are, got a plain tensor")


def _register(op: OpOverload, rule: Callable[[OpOverload, Arguments], Any]) -> None:
    names = [argument.name for argument in op._schema.arguments]

    def dispatch(cls: type, func: OpOverload, types: Any, args: Any, kwargs: Arguments) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        _check_one_mesh(arguments)
        # Autograd has seen the op already, and must not record its parts.
        with torch.no_grad():
            return rule(op, arguments)

    torch.library.register_torch_dispatch(op, DTensor, dispatch, lib=library)


for _name in PRODUCTS:
    _register(getattr(torch.ops.fp4, _name).default, partial(_product, _name))
_register(torch.ops.fp4._input_gradient.default, _input_gradient)
_register(torch.ops.fp4._grouped_input_gradient.default, _input_gradient)
_register(torch.ops.fp4._sum_groups.default, _sum_groups)
_register(torch.ops.fp4.quantize.default, partial(_convert, "x"))
_register(torch.ops.fp4.dequantize.default, partial(_convert, "codes"))
