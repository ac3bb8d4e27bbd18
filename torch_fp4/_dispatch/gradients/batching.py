"""The ops under `torch.vmap`, which `jacrev` and per-sample gradients are built on.

A batch of x alone becomes more rows of one product. Anything else takes a call for each sample.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_fp4._private_names.torch import OpOverload
from torch_fp4.ops import library

# The tensors whose shapes do not depend on the rows of x.
_SHARED_BY_ROWS = {"w", "w_scale", "w_global_scale", "bias", "norm_weight", "offsets"}


def register(op: OpOverload) -> None:
    torch.library.register_vmap(op, partial(_batched, op), lib=library)


def _batched(op: OpOverload, info: Any, dims: tuple[Any, ...], *inputs: Any, **options: Any) -> Any:
    names = [argument.name for argument in op._schema.arguments]
    others = dict(zip(names[1:], inputs[1:], strict=False))
    given = {name for name, value in others.items() if isinstance(value, Tensor)}
    if "w" in given and given <= _SHARED_BY_ROWS and not any(map(_is_batched, dims[1:])):
        x = inputs[0].movedim(dims[0], 0)
        if "offsets" in given and x.dim() == 3 and x.shape[0] * x.shape[1] < 2**31:
            return _interleaving_rows(op, x, others | options), 1
        # gemv takes no more rows, and gemm has the same arguments.
        is_gemv = op is torch.ops.fp4.gemv.default
        if others["w"].dim() == 2 and (x.dim() == 2 if is_gemv else x.dim() >= 2):
            return (torch.ops.fp4.gemm.default if is_gemv else op)(x, **others, **options), 0

    if info.batch_size == 0:
        raise ValueError(f"vmap of {op.name()} with these arguments needs a sample, got none")
    results = [
        op(*map(partial(_sample, index), inputs, dims), **options)
        for index in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), 0


def _is_batched(dim: Any) -> bool:
    """A list of sizes has a list of Nones."""
    return isinstance(dim, int)


def _sample(index: int, value: Any, dim: Any) -> Any:
    return value.select(dim, index) if _is_batched(dim) else value


def _interleaving_rows(op: OpOverload, x: Tensor, arguments: dict[str, Any]) -> Tensor:
    """From `[samples, T, K]` to `[T, samples, N]`, so that each group stays in one piece."""
    samples, rows, _ = x.shape
    offsets = arguments["offsets"].clamp(0, rows) * samples
    result: Tensor = op(x.transpose(0, 1).flatten(0, 1), **arguments | {"offsets": offsets})
    return result.view(rows, samples, result.shape[-1])
