"""Marlin, vLLM's dense FP4 kernel for sm_80, with the settings that vLLM gives it.

It gets the row's shape and format with bfloat16 activations, whatever x the row has, and its own
repacked weight. Only vLLM's compiled library is loaded, as importing vLLM takes many seconds. So
the scales are laid out here, as `prepare_fp4_layer_for_marlin` does. Written against version 0.26.
"""

import functools
import importlib.util
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fp4._bench.groups import Row
from torch_fp4._bench.timing import Trial, rotation
from torch_fp4._bench.trials import assert_roughly
from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

_LIBRARY = "_C_stable_libtorch.abi3.so"
_E2M1_TYPE_ID = 0x2_0000_0001_0102  # vllm.scalar_type.scalar_types.float4_e2m1f.id
_TILE_N, _TILE_K = 64, 128
_LARGEST_E4M3 = 448
# The kernel unpacks a code as 2^-126 of its value, and takes NVFP4's scales times 2^7.
_CODE_FACTOR, _SCALE_FACTOR = 2.0**-126, 2.0**7
_MAX_RELATIVE_ERROR = 0.02


@functools.cache
def _ops() -> Any:
    spec = importlib.util.find_spec("vllm")
    assert spec is not None
    assert spec.submodule_search_locations is not None
    torch.ops.load_library(str(Path(next(iter(spec.submodule_search_locations)), _LIBRARY)))
    return torch.ops._C


def marlin_scales(scale: Tensor, format: str) -> tuple[Tensor, Tensor | None]:
    """Marlin's scales and global scale, for row-major scale bytes with a global scale of 1."""
    # Each 64 rows of w are an 8 x 8 transpose, in which the middle two of every four swap.
    tiles = scale.T.reshape(-1, 8, 8).mT
    laid_out = tiles.reshape(-1, 2, 2).mT.reshape(scale.T.shape).contiguous()
    if format == "mxfp4":
        return laid_out.view(torch.float8_e8m0fnu), None
    values = laid_out.view(torch.float8_e4m3fn).float()
    factor = _SCALE_FACTOR * 2.0 ** math.floor(math.log2(_LARGEST_E4M3 / float(values.max())))
    # An unsigned E5M3: float16 without its sign and its last seven bits.
    e5m3 = ((values * factor).half().view(torch.int16) >> 7).to(torch.uint8)
    return e5m3.view(torch.float8_e4m3fn), values.new_full([1], 1 / (_CODE_FACTOR * factor))


def trials(row: Row, device: torch.device) -> list[Trial]:
    ops, case = _ops(), Case(row.case.format, row.case.m, row.case.n, row.case.k)
    operands = case.build(device)
    more_n, more_k = -case.n % _TILE_N, -case.k % _TILE_K
    n, k = case.n + more_n, case.k + more_k
    x = F.pad(operands.x, (0, more_k))
    codes = F.pad(operands.w, (0, more_k // 2, 0, more_n)).view(torch.int32).T.contiguous()
    scale = F.pad(operands.w_scale, (0, more_k // reference.BLOCK_SIZE[case.format], 0, more_n))

    no_permutation = codes.new_empty(0)
    codes = ops.gptq_marlin_repack(codes, no_permutation, k, n, num_bits=4, is_a_8bit=False)
    scale, global_scale = marlin_scales(scale, case.format)
    locks = codes.new_zeros(torch.cuda.get_device_properties(device).multi_processor_count)
    unused = ("c_or_none", "b_bias_or_none", "a_scales", "b_zeros_or_none", "g_idx_or_none")
    gemm = partial(
        ops.marlin_gemm,
        x,
        **dict.fromkeys([*unused, "perm_or_none"]),
        global_scale=global_scale,
        workspace=locks,
        b_type_id=_E2M1_TYPE_ID,
        size_m=case.m,
        size_n=n,
        size_k=k,
        is_k_full=True,
        use_atomic_add=False,
        use_fp32_reduce=True,
        is_zp_float=False,
    )

    def check(result: Tensor) -> None:
        assert_roughly(result[:, : case.n], operands.expected, _MAX_RELATIVE_ERROR)

    calls = [partial(gemm, b_q_weight=w, b_scales=s) for w, s in rotation(codes, scale)]
    return [Trial(calls, check)]
