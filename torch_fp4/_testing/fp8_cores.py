"""Which products run on Hopper's FP8 tensor cores, whose short sums need a wider error bound."""

from typing import TYPE_CHECKING, Any

import torch

from torch_fp4._native import batch_invariance, planner

if TYPE_CHECKING:
    from torch_fp4._testing.cases import Case


def card_of(device: torch.device) -> planner.Card | None:
    if device.type != "cuda":
        return None
    with torch.cuda.device(device):
        return planner.current_card()


def may_round(case: "Case", device: torch.device) -> bool:
    """Whether a kernel on the device can use the permission of `precision="fp8"`."""
    card = card_of(device) if case.precision == "fp8" else None
    return card is not None and card.capability == 90 and not batch_invariance.is_enabled()


def options_for(kernel: str) -> dict[str, Any]:
    """What a `Case` of MXFP4 needs so that the kernel, or a plan of it, can serve."""
    needs: dict[str, dict[str, Any]] = {
        "wgmma_fp8": {"quantize_x": True},
        "wgmma_lossy": {"precision": "fp8"},
    }
    return needs.get(kernel.split()[0], {})


def serve(case: "Case", device: torch.device) -> bool:
    """Under the plan that is forced now, if any. `streams` would plan each slice alone."""
    if not case.has_narrow_x or (card := card_of(device)) is None:
        return False
    plans = [
        planner.describe(
            case.format,
            case.m,
            case.n,
            case.k,
            slices=slices,
            x=case.x,
            quantize_x=case.quantize_x,
            w_layout=case.w_layout,
            scale_layout=case.w_scale_layout,
            batch_invariant=batch_invariance.is_enabled(),
            card=card,
        )
        for slices in {1, *case.batch}
    ]
    return any(plan.startswith("wgmma_fp8 ") for plan in plans)
