"""Refuses scales that would turn a model's output into NaN or nonsense."""

from torch import Tensor

from torch_fp4._formats import FORMATS


def check_block_scales(where: str, scale: Tensor, format: str) -> None:
    first_bad = FORMATS[format].nan_scale
    if scale.numel() and int(scale.max()) >= first_bad:
        position = (scale >= first_bad).nonzero()[0].tolist()
        byte = int(scale[tuple(position)])
        kind = "NaN" if byte & 0x7F == 0x7F else "negative"
        raise ValueError(f"{where} has a {kind} block scale: byte {byte:#04x} at {position}")


def is_usable(global_scale: Tensor) -> Tensor:
    # Conventions differ in whether it multiplies or divides, so both must work.
    return (global_scale > 0) & global_scale.isfinite() & global_scale.reciprocal().isfinite()


def check_global_scale(where: str, scale: Tensor) -> None:
    good = is_usable(scale)
    if not good.all():
        raise ValueError(
            f"{where} must be positive and finite, as must its reciprocal, "
            f"got {float(scale[~good].flatten()[0])}"
        )


def one_global_scale(name: str, scale: Tensor) -> Tensor:
    """The one value, of shape [1], that a checkpoint has for all of a layer's rows."""
    check_global_scale(name, scale)
    distinct: Tensor = scale.unique()
    if len(distinct) != 1:
        raise ValueError(f"{name} differs by row, which a checkpoint cannot store")
    return distinct
