"""How the ops run on DTensors.

Every dimension of every operand is named for its axis. The packed operand's placements say which
axis each dimension of the mesh splits, and the other operands are redistributed to match.

`register_sharding` will not do: its cache ignores string arguments such as the layouts, and it
would have each rank add a rounded share of the bias and round its own part of a sum.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.utils._pytree import tree_map

from torch_fp4 import _checks, meta
from torch_fp4._formats import ROW, Format
from torch_fp4.ops import library

_Axes = tuple[str | None, ...]
_Arguments = dict[str, Any]


@dataclass(frozen=True)
class _Split:
    mesh: DeviceMesh
    axes: _Axes  # one for each dimension of the mesh; None where ranks repeat the work

    @classmethod
    def of(cls, *operands: tuple[DTensor, _Axes]) -> "_Split":
        """For each dimension of the mesh, the first operand that is split there decides."""
        mesh = operands[0][0].device_mesh
        axes: list[str | None] = [None] * mesh.ndim
        for tensor, names in operands:
            for index, placement in enumerate(tensor.placements):
                if axes[index] is None and type(placement) is Shard:
                    axes[index] = names[placement.dim]
        return cls(mesh, tuple(axes))

    def check_whole_blocks(self, name: str, k: int, format: Format) -> None:
        ranks = math.prod(self.mesh.size(i) for i, axis in enumerate(self.axes) if axis == "k")
        if k % (ranks * format.block_size):
            raise ValueError(
                f"{name} must be split along K into equal numbers of whole {format.name} blocks of "
                f"{format.block_size}, got K = {k} over {ranks} ranks; "
                "torch_fp4.parallel.RowwiseParallel pads a layer to fit"
            )

    def check_layout(self, arguments: _Arguments, name: str, axes: _Axes) -> None:
        layout = arguments.get(name, "row")
        if layout != "row" and any(axis in axes for axis in self.axes):
            raise ValueError(f"{name} must be 'row' for an operand that is split, got '{layout}'")

    def local(self, arguments: _Arguments, axes_of: dict[str, _Axes]) -> _Arguments:
        """The arguments of this rank's call."""
        local = dict(arguments)
        for name, tensor in arguments.items():
            if isinstance(tensor, DTensor):
                axes = axes_of[name]
                axes = axes[len(axes) - tensor.dim() :]  # a bias may lack the batch
                if name.endswith("global_scale"):
                    axes = _where_not_broadcast(axes, tensor)
                if list(tensor.placements) != (placements := self._placements(axes)):
                    # torch 2.11 fails on a tensor that requires a gradient while they are off.
                    tensor = cast(DTensor, tensor.detach()) if tensor.requires_grad else tensor
                    tensor = tensor.redistribute(placements=placements)
                local[name] = tensor.to_local()
        return local

    def join(
        self, local: Tensor, shape: Sequence[int], axes: _Axes, summed: str | None = None
    ) -> DTensor:
        return DTensor.from_local(
            local,
            self.mesh,
            self._placements(axes, summed),
            shape=torch.Size(shape),
            stride=make_contiguous_strides_for(tuple(shape)),
        )

    def is_first_along(self, axis: str) -> bool:
        return not any(self.mesh.get_local_rank(i) for i, a in enumerate(self.axes) if a == axis)

    def _placements(self, axes: _Axes, summed: str | None = None) -> list[Placement]:
        by_axis: dict[str | None, Placement] = {axis: Shard(dim) for dim, axis in enumerate(axes)}
        by_axis |= {summed: Partial(), None: Replicate()}
        return [by_axis.get(axis, Replicate()) for axis in self.axes]


def _where_not_broadcast(axes: _Axes, global_scale: Tensor) -> _Axes:
    if global_scale.numel() == 1:
        return ()
    sizes = global_scale.shape
    return tuple(None if size == 1 else axis for axis, size in zip(axes, sizes, strict=True))


def _rounded(sums: DTensor, dtype: torch.dtype) -> Tensor:
    """Partial sums are added while they are float32, so that the result is rounded once."""
    if sums.dtype == dtype:
        return sums
    whole = [Replicate() if each.is_partial() else each for each in sums.placements]
    return sums.redistribute(placements=whole).to(dtype)


def _row_axes(tensor: Tensor, first: int = 0) -> _Axes:
    return tuple(f"rows {dim}" for dim in range(first, tensor.dim() - 1))


def _split_product(arguments: _Arguments, x: DTensor) -> tuple[_Split, _Axes, dict[str, _Axes]]:
    """Also the axes of the rows of x, and of the weight's tensors."""
    w = arguments["w"]
    batch = ("batch",) * (w.dim() - 2)
    rows, w_axes = (*batch, *_row_axes(x, len(batch))), (*batch, "n", "k")
    split = _Split.of((w, w_axes), (x, (*rows, None)))
    split.check_layout(arguments, "w_layout", w_axes)
    split.check_layout(arguments, "w_scale_layout", w_axes)
    return split, rows, {"w": w_axes, "w_scale": w_axes, "w_global_scale": w_axes[:-1]}


def _product(name: str, op: OpOverload, arguments: _Arguments) -> Tensor:
    x, w = arguments["x"], arguments["w"]
    out_dtype = arguments.pop("out_dtype", None)
    product = meta._Product(name, **arguments)
    format = product.check()
    dtype = product.result_dtype(out_dtype)
    split, rows, axes = _split_product(arguments, x)
    split.check_whole_blocks("w", 2 * w.shape[-1], format)
    if product.x_scale is not None:
        split.check_layout(arguments, "x_scale_layout", (*rows, "k"))
    axes |= {"x": (*rows, "k"), "x_scale": (*rows, "k"), "x_global_scale": rows}
    local = split.local(arguments, axes | {"bias": axes["w_global_scale"]})
    if not split.is_first_along("k"):
        local["bias"] = None
    local |= {"format": format.name, "out_dtype": torch.float32 if "k" in split.axes else dtype}
    return _rounded(split.join(op(**local), product.result_shape, (*rows, "n"), "k"), dtype)


def _input_gradient(op: OpOverload, arguments: _Arguments) -> Tensor:
    grad, dtype = arguments["grad"], arguments["dtype"]
    split, rows, axes = _split_product(arguments, grad)
    local = split.local(arguments, axes | {"grad": (*rows, "n")})
    if "n" in split.axes:
        local["dtype"] = torch.float32
    shape = [*grad.shape[:-1], 2 * arguments["w"].shape[-1]]
    return _rounded(split.join(op(**local), shape, (*rows, "k"), "n"), dtype)


def _convert(source: str, op: OpOverload, arguments: _Arguments) -> Any:
    """`quantize` and `dequantize`, whose results are split as their `source` argument is."""
    tensor = arguments[source]
    shapes = op(**{name: _without_data(value) for name, value in arguments.items()})
    axes = (*_row_axes(tensor), "k")
    split = _Split.of((tensor, axes))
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


def _check_one_mesh(arguments: _Arguments) -> None:
    mesh = next(each.device_mesh for each in arguments.values() if isinstance(each, DTensor))
    for name, value in arguments.items():
        if isinstance(value, DTensor):
            if value.device_mesh != mesh:
                raise ValueError(f"{name} must be on {mesh} like the rest, got {value.device_mesh}")
        elif isinstance(value, Tensor) and not (
            name.endswith("global_scale") and value.numel() == 1
        ):
            raise ValueError(f"{name} must be a DTensor as other operands are, got a plain tensor")


def _register(op: OpOverload, rule: Callable[[OpOverload, _Arguments], Any]) -> None:
    names = [argument.name for argument in op._schema.arguments]

    def dispatch(cls: type, func: OpOverload, types: Any, args: Any, kwargs: _Arguments) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        _check_one_mesh(arguments)
        # Autograd has seen the op already, and must not record its parts.
        with torch.no_grad():
            return rule(op, arguments)

    torch.library.register_torch_dispatch(op, DTensor, dispatch, lib=library)


_register(torch.ops.fp4.gemm.default, partial(_product, "gemm"))
_register(torch.ops.fp4.gemv.default, partial(_product, "gemv"))
_register(torch.ops.fp4._input_gradient.default, _input_gradient)
_register(torch.ops.fp4.quantize.default, partial(_convert, "x"))
_register(torch.ops.fp4.dequantize.default, partial(_convert, "codes"))
