"""Under autocast the products cast float x as `F.linear` would, and touch nothing else.

`torch.library.register_autocast` will not do: it drops keyword arguments, and would also cast
FP8 activations, typed scales and global scales.
"""

from typing import Any

import torch
from torch import Tensor

from torch_fp4._formats import FLOAT_DTYPES
from torch_fp4._private_names.torch import ExcludeDispatchKeyGuard, OpOverload
from torch_fp4.ops import FUSED_PRODUCTS, PRODUCTS, library


def _register(op: OpOverload, device_type: str, key: torch.DispatchKey) -> None:
    autocast = torch.DispatchKeySet(key)

    def kernel(x: Tensor, *args: Any, **options: Any) -> Any:
        with ExcludeDispatchKeyGuard(autocast):
            if x.dtype in FLOAT_DTYPES:
                x = x.to(torch.get_autocast_dtype(device_type))
            return op(x, *args, **options)

    library.impl(op, kernel, key.name)


for _name in (*PRODUCTS, *FUSED_PRODUCTS, "experts"):
    _product = getattr(torch.ops.fp4, _name)
    for _overload in _product.overloads():
        _register(getattr(_product, _overload), "cpu", torch.DispatchKey.AutocastCPU)
        _register(getattr(_product, _overload), "cuda", torch.DispatchKey.AutocastCUDA)
