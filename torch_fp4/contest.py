"""Drop-in `custom_kernel` functions for two GPU MODE problems: each is one op call on views."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_fp4 import ops  # noqa: F401

__all__ = ["mxfp4_mm", "nvfp4_gemv"]


def _blocked_bytes(scale: Tensor) -> Tensor:
    """The problem's 6-D view of blocked scales, back in the order of its memory."""
    # The problem's text calls the dtype float8_e4m3fnuz, but the bytes are float8_e4m3fn.
    return scale.view(torch.uint8).permute(5, 2, 4, 0, 1, 3).contiguous()


def nvfp4_gemv(data: Sequence[Tensor]) -> Tensor:
    """Fill and return `c` of `(a, b, sfa, sfb, sfa_permuted, sfb_permuted, c)`.

    `a` is `[M, K/2, L]` and `b` is `[128, K/2, L]`, of which row 0 counts; `c` is `[M, 1, L]`.
    """
    a, b, _, _, sfa_permuted, sfb_permuted, c = data
    torch.ops.fp4.gemv.out(
        b[0].t(),
        a.permute(2, 0, 1),
        _blocked_bytes(sfa_permuted),
        _blocked_bytes(sfb_permuted),
        format="nvfp4",
        w_scale_layout="blocked",
        x_scale_layout="blocked",
        out=c[:, 0].t(),
    )
    return c


def mxfp4_mm(data: Sequence[Tensor]) -> Tensor:
    """Return bfloat16 `[M, N]` for `(A, B, B_q, B_shuffle, B_scale_sh)`, quantising A to MXFP4."""
    a, _, b_q, b_shuffle, b_scale_shuffled = data
    # The shuffle follows AMD's matrix instructions, and is of use only there.
    shuffled = torch.version.hip is not None
    result: Tensor = torch.ops.fp4.gemm(
        a,
        b_shuffle if shuffled else b_q,
        b_scale_shuffled,
        format="mxfp4",
        quantize_x=True,
        w_layout="aiter" if shuffled else "row",
        w_scale_layout="aiter",
        out_dtype=torch.bfloat16,
    )
    return result
