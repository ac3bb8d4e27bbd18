"""A linear layer of vLLM's, on `fp4::gemm`."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear

from torch_fp4.integrations._vllm.parameters import Scheme, converting, same_bytes, unused
from torch_fp4.nn._precision import keywords


def why_not(layer: Any, scheme: Scheme, config: Any) -> str | None:
    if (backend := config.kernel_config.linear_backend) != "auto":
        return f"the linear backend {backend!r} was asked for"
    # A layer has this size only if it is split.
    k = getattr(layer, "input_size_per_partition", layer.input_size)
    if k % scheme.format.block_size:
        return f"{k} columns for each rank are not whole blocks of {scheme.format.block_size}"
    return None


@linear.register_weight_loader_v2_supported_method
class Fp4LinearMethod(linear.LinearMethodBase):
    supports_pre_processed_weights = True  # or vLLM's weight cache would refuse the model

    def __init__(self, scheme: Scheme, precision: str, on_loaded: Callable[[], None]) -> None:
        self._on_loaded, self._scheme = on_loaded, scheme
        # As plain strings, which cost torch.compile nothing to trace.
        self._options = keywords(scheme.format.name, precision)
        self._codes, self._global_scale = scheme.codes, scheme.global_scale

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: MethodType,
        **_: Any,
    ) -> None:
        scheme, n, k = self._scheme, sum(output_partition_sizes), input_size_per_partition
        layer.input_size_per_partition, layer.output_size_per_partition = k, n
        layer.logical_widths = output_partition_sizes

        as_bytes = converting(weight_loader, same_bytes)
        matrix = {"input_dim": 1, "output_dim": 0, "weight_loader": as_bytes}
        codes = torch.empty(n, k // 2, dtype=torch.uint8)
        scale = torch.empty(n, k // scheme.format.block_size, dtype=scheme.scale_dtype)
        layer.register_parameter(scheme.codes, parameter.ModelWeightParameter(data=codes, **matrix))
        layer.weight_scale = parameter.GroupQuantScaleParameter(data=scale, **matrix)

        if scheme.global_scale:
            # Given as a scale for each row, it goes wherever the rows of its own projection go.
            by_row = converting(
                _into_rows(weight_loader), lambda _, x: scheme.factor(x).expand(output_size)
            )
            factors = parameter.PerTensorScaleParameter(
                data=torch.empty(n, dtype=torch.float32), weight_loader=by_row
            )
            layer.register_parameter(scheme.global_scale, factors)
        for name in scheme.input_scales:
            layer.register_parameter(name, unused())

    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM's own methods end with a `weight`, and its latent attention reads the dtype of that.
        # A reload comes here with temporary tensors, so the first one stays.
        if not hasattr(layer, "weight"):
            vars(layer)["weight"] = getattr(layer, self._codes)
        self._on_loaded()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        codes = getattr(layer, self._codes)
        global_scale = getattr(layer, self._global_scale) if self._global_scale else None
        result: Tensor = torch.ops.fp4.gemm.default(
            x, codes, layer.weight_scale, None, global_scale, None, bias, **self._options
        )
        return result


def _into_rows(loader: MethodType) -> MethodType:
    """A layer's loader, to which a scale for the tensor appears as a scale for each row.

    A model must not see it so. Falcon's, for one, would reorder the stored scalar as it does rows.
    """
    loader_function = loader.__func__

    @functools.wraps(loader_function)
    def load(layer: Any, param: Any, *args: Any, **kwargs: Any) -> Any:
        rows = parameter.ChannelQuantScaleParameter(
            data=param.data, output_dim=0, weight_loader=None
        )
        rows.tp_rank, rows.tp_size = param.tp_rank, param.tp_size
        return loader_function(layer, rows, *args, **kwargs)

    return MethodType(load, loader.__self__)
