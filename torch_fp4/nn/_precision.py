"""The `precision` of a layer. It is a choice made at run time, and no part of the layer's state."""

from typing import Any

from torch.nn import Module

from torch_fp4 import _checks


class WithPrecision:
    _precision = "exact"  # for a pickle that is older than the attribute

    @property
    def precision(self) -> str:
        """With "fp8", products may round to E4M3 where that is faster. The default is "exact"."""
        return self._precision

    @precision.setter
    def precision(self, precision: str) -> None:
        _checks.check_precision(precision)
        self._use_precision(precision)

    def _use_precision(self, precision: str) -> None:
        self._precision = precision

    def _precision_repr(self) -> str:
        return "" if self._precision == "exact" else f", precision={self._precision!r}"


def keywords(format: str, precision: str) -> dict[str, Any]:
    """For any product op. A keyword takes host time, even at its default."""
    return (
        {"format": format} if precision == "exact" else {"format": format, "precision": precision}
    )


def set_precision(model: Module, precision: str) -> None:
    for module in model.modules():
        if isinstance(module, WithPrecision):
            module.precision = precision
