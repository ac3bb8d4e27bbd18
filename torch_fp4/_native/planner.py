"""Prints and forces the plans of the CUDA and HIP back ends. It needs no GPU, and is not stable."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from torch_fp4 import _native
from torch_fp4._native import route_mode
from torch_fp4._native.switch import Switch


class Card(NamedTuple):
    """What the planner knows of a GPU. The capability is that of the code which runs there."""

    capability: int  # for AMD, the number after "gfx"
    sm_count: int
    hardware: int | None = None  # the card's own capability, such as 103

    @property
    def route_capability(self) -> int:
        """A vendor's library brings its own code."""
        return self.hardware or self.capability

    @property
    def is_amd(self) -> bool:
        return self.capability >= 900


CARDS = {
    "a100": Card(80, 108),
    "rtx4090": Card(80, 128),
    "h100": Card(90, 132),
    "b200": Card(100, 148),
    "rtx5090": Card(120, 170),
    "mi300x": Card(942, 304),
    "mi355x": Card(950, 256),
}

# In the order of the enumerations in csrc/core.
_FORMATS = ("nvfp4", "mxfp4")
_X_KINDS = ("bfloat16", "float16", "float32", "fp8", "packed")
_SCALE_LAYOUTS = ("row", "blocked", "aiter")


def current_card() -> Card:
    """The card of torch's current device."""
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    if torch.version.hip:
        # Any other card is refused by the first call on it.
        gfx = 950 if device.gcnArchName.startswith("gfx950") else 942
        return Card(gfx, device.multi_processor_count)
    built = {int(name.strip("sm_af")) for name in _native.build_info().architectures}
    capability = 10 * device.major
    hardware = capability + device.minor
    return Card(capability if capability in built else 80, device.multi_processor_count, hardware)


def describe(
    format: str,
    m: int,
    n: int,
    k: int,
    *,
    slices: int = 1,
    x: str = "bfloat16",
    quantize_x: bool = False,
    scale_layout: str = "row",
    grouped: bool = False,
    batch_invariant: bool = False,
    card: Card,
) -> str:
    """The plan that a product of contiguous tensors gets. If grouped, m counts all rows."""
    if min(slices, m, n) == 0:
        return "nothing to launch"
    kinds = (
        _X_KINDS.index(x),
        quantize_x,
        _SCALE_LAYOUTS.index(scale_layout),
        grouped,
        batch_invariant,
    )
    sizes = slices, m, n, k
    return _text(card, "describe_plan", *card[:2], _FORMATS.index(format), *sizes, *kinds)


def kernels(card: Card) -> list[str]:
    """Each kernel and tile that the card can run, as words for `force`."""
    return _text(card, "list_kernels", card.capability).splitlines()


@contextmanager
def force(plan: str) -> Iterator[None]:
    """Prefers plans whose description has all these words, in every thread, within the block.

    A product that no such plan can serve keeps its usual one. None takes a vendor's route.
    """
    if not plan.strip():
        raise _bad_plan(plan)
    with _switch.hold(plan), route_mode.force("off"):
        yield


def _bad_plan(plan: str) -> ValueError:
    return ValueError(f"plan: expected words such as 'mma rows=32 k_split=4', got {plan!r}")


def _select(plan: str) -> None:
    """A back end that does not know the words is left to plan freely."""
    accepted = False
    for symbol in ("torch_fp4_force_plan", "torch_fp4_hip_force_plan"):
        function = _native.library[symbol]
        function.restype = ctypes.c_bool
        if function(plan.encode()):
            accepted = True
        else:
            function(b"")
    if not accepted:
        raise _bad_plan(plan)


_switch = Switch("", _select)


def _text(card: Card, name: str, *numbers: int) -> str:
    function = _native.library[f"torch_fp4_hip_{name}" if card.is_amd else f"torch_fp4_{name}"]
    function.restype = ctypes.c_char_p
    text: bytes = function(*map(ctypes.c_int64, numbers))
    return text.decode()
