"""The schemas of `torch.ops.fp4`. docs/api.md says what the arguments mean.

The CPU and CUDA kernels are native and register themselves. Schemas are defined here because tags
cannot be set through the C interface of torch 2.11.
"""

import torch

from torch_fp4 import _native  # noqa: F401

_PRODUCT_ARGUMENTS = (
    "Tensor x, Tensor w, Tensor w_scale, Tensor? x_scale=None, "
    "Tensor? w_global_scale=None, Tensor? x_global_scale=None, Tensor? bias=None, *, "
    "str? format=None, bool quantize_x=False, "
    'str w_layout="row", str w_scale_layout="row", str x_scale_layout="row"'
)
_WEIGHT_ONLY_OPTIONS = "Tensor? w_global_scale=None, Tensor? bias=None, *, str? format=None"
_GATE_OPTIONS = "bool interleaved=False, float alpha=1.0, float? limit=None, float up_shift=0.0"
_NORM_OPTIONS = "float eps=1e-6, float norm_shift=0.0"
_PRECISION = 'str precision="exact"'
_RESULT_OPTIONS = f"ScalarType? out_dtype=None, {_PRECISION}"
_PLAIN_OPTIONS = f"int streams=0, {_PRECISION}"
_EXPERTS_TENSORS = (
    "Tensor x, Tensor top_k_index, Tensor top_k_weights, "
    "Tensor gate_up, Tensor gate_up_scale, Tensor down, Tensor down_scale, "
    "Tensor? gate_up_global_scale=None, Tensor? down_global_scale=None, "
    "Tensor? gate_up_bias=None, Tensor? down_bias=None"
)
_EXPERTS_OPTIONS = f'str? format=None, str activation="swiglu", {_GATE_OPTIONS}, {_RESULT_OPTIONS}'

# Calls are matched to overloads in this order and a miss is slow, so the usual form comes first.
_SCHEMAS = (
    f"gemm({_PRODUCT_ARGUMENTS}, ScalarType? out_dtype=None, {_PLAIN_OPTIONS}) -> Tensor",
    f"gemv({_PRODUCT_ARGUMENTS}, ScalarType? out_dtype=None, {_PLAIN_OPTIONS}) -> Tensor",
    f"gemm.out({_PRODUCT_ARGUMENTS}, Tensor(a!) out, {_PLAIN_OPTIONS}) -> ()",
    f"gemv.out({_PRODUCT_ARGUMENTS}, Tensor(a!) out, {_PLAIN_OPTIONS}) -> ()",
    "grouped_gemm(Tensor x, Tensor w, Tensor w_scale, Tensor offsets, "
    f"{_WEIGHT_ONLY_OPTIONS}, {_RESULT_OPTIONS}) -> Tensor",
    "swiglu(Tensor x, Tensor w, Tensor w_scale, "
    f"{_WEIGHT_ONLY_OPTIONS}, {_GATE_OPTIONS}, {_RESULT_OPTIONS}) -> Tensor",
    "grouped_swiglu(Tensor x, Tensor w, Tensor w_scale, Tensor offsets, "
    f"{_WEIGHT_ONLY_OPTIONS}, {_GATE_OPTIONS}, {_RESULT_OPTIONS}) -> Tensor",
    "norm_gemm(Tensor x, Tensor w, Tensor w_scale, Tensor norm_weight, "
    f"{_WEIGHT_ONLY_OPTIONS}, {_NORM_OPTIONS}, {_RESULT_OPTIONS}) -> Tensor",
    "norm_swiglu(Tensor x, Tensor w, Tensor w_scale, Tensor norm_weight, "
    f"{_WEIGHT_ONLY_OPTIONS}, {_NORM_OPTIONS}, {_GATE_OPTIONS}, {_RESULT_OPTIONS}) -> Tensor",
    "gemm_add(Tensor x, Tensor w, Tensor w_scale, Tensor residual, "
    f"{_WEIGHT_ONLY_OPTIONS}, {_RESULT_OPTIONS}) -> Tensor",
    f"experts({_EXPERTS_TENSORS}, *, {_EXPERTS_OPTIONS}) -> Tensor",
    f"_fused_experts({_EXPERTS_TENSORS}, {_EXPERTS_OPTIONS}) -> Tensor?",
    "quantize(Tensor x, str format, Tensor? global_scale=None, *, "
    'str? rule=None, str scale_layout="row") -> (Tensor codes, Tensor scale)',
    "dequantize(Tensor codes, Tensor scale, Tensor? global_scale=None, *, "
    'str? format=None, str scale_layout="row", ScalarType? dtype=None) -> Tensor',
)

PRODUCTS = ("gemm", "gemv", "grouped_gemm", "swiglu", "grouped_swiglu")
# These take in the norm before a product, or the addition after it.
FUSED_PRODUCTS = ("norm_gemm", "norm_swiglu", "gemm_add")

# With exact strides, compiled calls see what eager ones see and inductor never copies a weight.
TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)

library = torch.library.Library("fp4", "DEF")
for _schema in _SCHEMAS:
    library.define(_schema, tags=TAGS)
