"""vLLM's routed experts, on `fp4::experts`. vLLM routes, runs the shared experts and reduces."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from torch_fp4._checkpoints.exporters.gpt_oss import GptOss
from torch_fp4.integrations._vllm.parameters import Scheme, converting, same_bytes, unused
from torch_fp4.nn._precision import keywords

# vLLM's prefixes for the gate and up projections together, and for the down projection.
_GATE_UP, _DOWN = "w13_", "w2_"
# These set a `post_gemm2_hook` in vLLM's kernels once the weights are loaded, which is too late to
# step aside, and their layers give no earlier sign. A test searches vLLM's models for others.
_MODELS_WITH_A_HOOK = {"ErgoForCausalLM"}


def why_not(layer: Any, scheme: Scheme, config: Any) -> str | None:
    moe, block_size = layer.moe_config, scheme.format.block_size
    parallel, is_gpt_oss = moe.moe_parallel_config, isinstance(scheme.convention, GptOss)
    if _needs_vllms_method(layer, config.model_config):
        return "the model extends vLLM's own kernels for experts"
    if moe.moe_backend != "auto":
        return f"the MoE backend {moe.moe_backend!r} was asked for"
    if moe.rocm_aiter_fmoe_enabled:  # vLLM 0.26 then gives a mask as the layer's `expert_map`
        return "aiter's kernels for experts were asked for"
    if moe.is_lora_enabled:
        return "LoRA on experts needs vLLM's own kernels"
    if parallel.dp_size > 1 or parallel.use_all2all_kernels:
        return "data parallelism sends tokens between ranks within vLLM's own kernels"
    if parallel.enable_eplb:
        return "load balancing moves experts between ranks"
    if layer.apply_router_weight_on_input or getattr(layer, "expert_substitution", None):
        return "the model does more than add the experts' weighted results"
    if _activation_of(layer) is None:
        return f"it lacks the activation {moe.activation.value!r} with these settings"
    if moe.has_bias and not is_gpt_oss:
        return "it loads the biases of experts only from gpt-oss's own format"
    # Only gpt-oss's loader splits between blocks; the others split evenly.
    if (size := moe.intermediate_size_per_partition) % block_size and not is_gpt_oss:
        return f"{size} columns for each rank are not whole blocks of {block_size}"
    return None


def _needs_vllms_method(layer: Any, model: Any) -> bool:
    """Our method has no kernel object to hook, and is of no class that a layer could pick by."""
    picks_its_method = type(layer)._get_quant_method is not RoutedExperts._get_quant_method
    architectures = getattr(model, "architectures", None) or ()  # a layer can be built alone
    return picks_its_method or not _MODELS_WITH_A_HOOK.isdisjoint(architectures)


def _activation_of(layer: Any) -> dict[str, Any] | None:
    """The op's keywords."""
    name, limit = layer.activation.value, layer.swiglu_limit
    alpha, shift = layer.swiglu_alpha, layer.swiglu_beta
    if name == "swigluoai_uninterleave" and None not in (limit, alpha, shift):
        return {"alpha": alpha, "limit": limit, "up_shift": shift}
    if name == "silu" and alpha in (None, 1) and not shift:
        return {"limit": limit}
    plain: dict[str, dict[str, Any]] = {
        "swigluoai": {"interleaved": True, "alpha": 1.702, "limit": 7.0, "up_shift": 1.0},
        "gelu": {"activation": "geglu"},
        "gelu_tanh": {"activation": "geglu_tanh"},
        "relu2_no_mul": {"activation": "relu2"},
    }
    return plain.get(name) if (limit, alpha, shift) == (None, None, None) else None


class Fp4ExpertsMethod(FusedMoEMethodBase):
    """vLLM's loader takes other paths for a class with "ModelOpt" or "compressed" in its name."""

    supports_pre_processed_weights = True  # or vLLM's weight cache would refuse the model

    def __init__(
        self, layer: Any, scheme: Scheme, precision: str, on_loaded: Callable[[], None]
    ) -> None:
        super().__init__(layer.moe_config)
        self._on_loaded, self._scheme = on_loaded, scheme
        self._options = keywords(scheme.format.name, precision) | (_activation_of(layer) or {})
        if isinstance(scheme.convention, GptOss):
            self.weight_dtype = "gpt_oss_mxfp4"  # by which its loader knows to split by blocks

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        block_size = self._scheme.format.block_size
        return hidden_size, -(-intermediate_size_per_partition // block_size) * block_size

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: MethodType,
        **_: Any,
    ) -> None:
        scheme, width = self._scheme, intermediate_size_per_partition
        rows = 2 * width if self.moe.is_act_and_mul else width
        as_bytes = converting(weight_loader, same_bytes)

        def add(name: str, like: Tensor, loader: MethodType, scale_of: str = "group") -> None:
            parameter: Any = torch.nn.Parameter(like, requires_grad=False)
            parameter.weight_loader, parameter.quant_method = loader, scale_of
            layer.register_parameter(name, parameter)

        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(num_experts, *shape, dtype=dtype)

        for stack, n, k in ((_GATE_UP, rows, hidden_size), (_DOWN, hidden_size, width)):
            blocks = k // scheme.format.block_size
            add(stack + scheme.codes, zeros(n, k // 2, dtype=torch.uint8), as_bytes)
            add(f"{stack}weight_scale", zeros(n, blocks, dtype=scheme.scale_dtype), as_bytes)
            if self.moe.has_bias:
                add(f"{stack}bias", zeros(n, dtype=params_dtype), weight_loader)
            for input_scale in scheme.input_scales:
                layer.register_parameter(stack + input_scale, unused())

        if name := scheme.global_scale:
            # The gate and the up projection each keep their own.
            whole_width = self.moe.intermediate_size
            by_row = converting(weight_loader, lambda _, x: scheme.factor(x).expand(whole_width))
            add(_GATE_UP + name, zeros(rows, dtype=torch.float32), by_row, "channel")
            by_expert = converting(weight_loader, lambda _, x: scheme.factor(x))
            add(_DOWN + name, zeros(dtype=torch.float32), by_expert, "tensor")

    def process_weights_after_loading(self, layer: Any) -> None:
        if isinstance(self._scheme.convention, GptOss):
            self._clear_padding(layer)
        self._on_loaded()

    def _clear_padding(self, layer: Any) -> None:
        """The last ranks may have blocks to spare, which vLLM's reload leaves uninitialised."""
        width = self.moe.intermediate_size_per_partition
        used = max(0, self.moe.intermediate_size - self.moe.tp_rank * width)
        for rows in (layer.w13_weight, layer.w13_weight_scale, layer.w13_bias):
            rows.data[:, 2 * used :] = 0
        layer.w2_weight_scale.data[..., used // self._scheme.format.block_size :] = 0

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids]  # -1 for another rank's, which adds zero
        codes, name = self._scheme.codes, self._scheme.global_scale
        result: Tensor = torch.ops.fp4.experts(
            x,
            topk_ids,
            topk_weights,
            getattr(layer, _GATE_UP + codes),
            layer.w13_weight_scale,
            getattr(layer, _DOWN + codes),
            layer.w2_weight_scale,
            getattr(layer, _GATE_UP + name) if name else None,
            getattr(layer, _DOWN + name)[:, None] if name else None,
            getattr(layer, "w13_bias", None),
            getattr(layer, "w2_bias", None),
            **self._options,
        )
        return result
