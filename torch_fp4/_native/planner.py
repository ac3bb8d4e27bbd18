"""Prints and forces the plans of the CUDA and HIP back ends. It needs no GPU, and is not stable."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from torch_fp4 import _native
from torch_fp4._native import route_mode
from torch_fp4._native.switch import Switch

_FIRST_AMD = 900


class Card(NamedTuple):
    """What the planner knows of a GPU. The capability is that of the code which runs there."""

    capability: int  # for AMD, the number after "gfx"
    sm_count: int
    hardware: int | None = None  # the card's own capability, such as 103
    memory_gb_per_s: int = 0  # or else that of its architecture's best-known card

    @property
    def hardware_capability(self) -> int:
        return self.hardware or self.capability

    @property
    def is_amd(self) -> bool:
        return self.capability >= _FIRST_AMD


CARDS = {
    "a100": Card(80, 108),
    "rtx3090": Card(80, 82, 86),
    "rtx4090": Card(80, 128, 89),
    "h100": Card(90, 132),
    "h200": Card(90, 132, 90, 4800),
    "b200": Card(100, 148),
    "rtx5090": Card(120, 170),
    "mi300x": Card(942, 304),
    "mi355x": Card(950, 256),
}

# In the order of the enumerations in csrc/core.
_FORMATS = ("nvfp4", "mxfp4")
_X_KINDS = ("bfloat16", "float16", "float32", "fp8", "packed")
_SCALE_LAYOUTS = ("row", "blocked", "aiter")


class Query(ctypes.Structure):
    """`PlanQuery` of csrc/core/plan_query.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("capability", "sm_count", "hardware", "memory_gb_per_s"),
            *("format", "m", "n", "k", "slices"),
            *("x_dtype", "quantize_x", "shuffled_w", "scale_layout"),
            *("grouped", "batch_invariant", "allows_fp8", "fp8_weights"),
        )
    )

    def numbers(self) -> dict[str, int]:
        """The arguments that make it again."""
        return {name: number for name, *_ in self._fields_ if (number := getattr(self, name))}


def current_card() -> Card:
    """The card of torch's current device."""
    index = torch.cuda.current_device()
    device = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        # Any other card is refused by the first call on it.
        gfx = 950 if device.gcnArchName.startswith("gfx950") else 942
        return Card(gfx, device.multi_processor_count)
    built = {int(name.strip("sm_af")) for name in _native.build_info().architectures}
    capability = 10 * device.major
    hardware = capability + device.minor
    code = capability if capability in built else 80
    return Card(code, device.multi_processor_count, hardware, _memory_gb_per_s(index))


@cache
def _memory_gb_per_s(index: int) -> int:
    """As csrc/cuda/backend.cu computes it. The driver is slow to tell the clock."""
    device = torch.cuda.get_device_properties(index)
    return int(device.memory_clock_rate * device.memory_bus_width // 4_000_000)


def query(
    format: str,
    m: int,
    n: int,
    k: int,
    *,
    slices: int = 1,
    x: str = "bfloat16",
    quantize_x: bool = False,
    w_layout: str = "row",
    scale_layout: str = "row",
    grouped: bool = False,
    batch_invariant: bool = False,
    precision: str = "exact",
    fp8_weights: bool = False,
    card: Card,
) -> Query:
    """A product of contiguous tensors. If grouped, m is all rows."""
    return Query(
        *(card.capability, card.sm_count, card.hardware_capability, card.memory_gb_per_s),
        *(_FORMATS.index(format), m, n, k, slices),
        *(_X_KINDS.index(x), quantize_x, w_layout == "aiter", _SCALE_LAYOUTS.index(scale_layout)),
        *(grouped, batch_invariant, precision == "fp8", fp8_weights),
    )


def chosen(product: Query) -> str:
    """The plan that the product gets."""
    if min(product.slices, product.m, product.n) == 0:
        return "nothing to launch"
    return _lines("describe_plan", product)[0]


def describe(format: str, m: int, n: int, k: int, **options: Any) -> str:
    return chosen(query(format, m, n, k, **options))


def shortlist(product: Query) -> list[str]:
    """The plans among which an NVIDIA card's planner chooses."""
    return _lines("shortlisted_plans", product)


def estimates_us(product: Query, costs: Sequence[float] | None = None) -> list[float]:
    """For the `shortlist`. `costs` replace the constants of csrc/cuda/plan/costs.h, in order."""
    if costs is not None and len(costs) != _native.library.torch_fp4_count_costs():
        raise ValueError("costs: the library was built with another number of them; build it again")
    given = None if costs is None else (ctypes.c_double * len(costs))(*costs)
    estimate = partial(_native.library.torch_fp4_estimate_plans, ctypes.byref(product), given)
    results = (ctypes.c_double * estimate(None))()
    estimate(results)
    return list(results)


def kernels(card: Card, fp8_weights: bool = False) -> list[str]:
    """Each kernel and tile that the card can run, as words for `force`."""
    return _lines("list_kernels", Query(card.capability, fp8_weights=fp8_weights))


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
    function = _native.library.torch_fp4_force_plan
    function.restype = ctypes.c_bool
    if not function(plan.encode()):
        raise _bad_plan(plan)


_switch = Switch("", _select)


def _lines(name: str, question: Query) -> list[str]:
    function = _native.library[f"torch_fp4_{name}"]
    function.restype = ctypes.c_char_p
    text: bytes = function(ctypes.byref(question))
    return text.decode().splitlines()
