"""Routes through vendors' libraries: torch's on Blackwell, and aiter on gfx950.

The native kernels keep the dispatch key. They ask once what a device offers, choose by the rules in
csrc/routes, and call back here. Both routes are tested against stand-ins, and neither has run on
its hardware.
"""

import ctypes
import enum
import warnings

import torch
from torch import Tensor

from torch_fp4 import _native
from torch_fp4._dispatch.routes import aiter, cublas, scaled_mm
from torch_fp4._dispatch.routes.product import Product
from torch_fp4._formats import FORMATS, SCALE_LAYOUTS
from torch_fp4._native import route_mode
from torch_fp4.ops import library

# By their numbers in csrc/routes/choice.h.
_ROUTES = {1: ("scaled_mm", scaled_mm.multiply), 2: ("aiter", aiter.multiply)}
# The routes whose libraries have failed to load or to build in this process.
_withdrawn: set[str] = set()


class Offers(enum.IntFlag):
    SCALED_MM_NVFP4 = 1
    SCALED_MM_MXFP4 = 2
    AITER = 4
    AT_ANY_M = 8
    NVFP4_N_IN_64S = 16


class RouteWarning(RuntimeWarning):
    """A vendor's library refused a call."""


def capability_of(device: torch.device) -> int:
    """103 for sm_103, 950 for gfx950, and 0 for the CPU or another AMD card."""
    if device.type == "cpu":
        return 0
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return 950 if card.gcnArchName.startswith("gfx950") else 0
    return int(10 * card.major + card.minor)


def offers(capability: int) -> Offers:
    found = Offers(0)
    if route_mode.current() == "off":
        return found
    if 100 <= capability < 130 and cublas.multiplies_nvfp4(capability):
        found |= Offers.SCALED_MM_NVFP4
        if cublas.needs_n_in_64s(capability):
            found |= Offers.NVFP4_N_IN_64S
    if 100 <= capability < 110 and scaled_mm.has_mxfp4():
        found |= Offers.SCALED_MM_MXFP4
    if capability == 950 and "aiter" not in _withdrawn and aiter.is_installed():
        found |= Offers.AITER
    return found | Offers.AT_ANY_M if found and route_mode.current() == "always" else found


def names(capability: int) -> list[str]:
    """The routes that such a card has here."""
    found = offers(capability)
    bits = {"scaled_mm": Offers.SCALED_MM_NVFP4 | Offers.SCALED_MM_MXFP4, "aiter": Offers.AITER}
    return [name for name in bits if bits[name] & found]


def choose(
    capability: int, format: str, m: int, n: int, k: int, *, w_layout: str, bare_bfloat16: bool
) -> str | None:
    """The route of a W4A4 product. `bare_bfloat16`: of that dtype, with no global scale or bias."""
    numbers = offers(capability), list(FORMATS).index(format), m, n, k
    flags = w_layout == "aiter", bare_bfloat16
    route = _native.library.torch_fp4_choose_route(*map(ctypes.c_int64, (*numbers, *flags)))
    return _ROUTES[route][0] if route else None


def _offered_routes(index: int) -> int:
    device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
    return int(offers(capability_of(device)))


def _take_route(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    x_scale: Tensor | None,
    w_global_scale: Tensor | None,
    x_global_scale: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    route: int,
    format: int,
    w_scale_layout: int,
    x_scale_layout: int,
    streams: int,
) -> bool:
    name, multiply = _ROUTES[route]
    layouts = list(SCALE_LAYOUTS.values())
    product = Product(
        *(x, w, w_scale, x_scale, w_global_scale, x_global_scale, bias, out),
        list(FORMATS.values())[format],
        layouts[w_scale_layout],
        layouts[x_scale_layout],
        streams if streams and cublas.calls_may_overlap(capability_of(out.device)) else 0,
    )
    try:
        multiply(product)
    except Exception as error:  # what a library refuses varies with its version and its build
        served = "this product"
        if isinstance(error, ImportError):
            served = "its products from now on"
            _withdrawn.add(name)
            _native.library.torch_fp4_forget_routes()
        warnings.warn(
            f"torch_fp4: the {name} route failed, so torch_fp4's own kernels serve {served}. "
            f"TORCH_FP4_ROUTES=off stops it from being tried. {type(error).__name__}: {error}",
            RouteWarning,
            stacklevel=1,
        )
        return False
    return True


for _kernel, _mutated in ((_offered_routes, ()), (_take_route, ("out",))):
    library.define(_kernel.__name__ + torch.library.infer_schema(_kernel, mutates_args=_mutated))
    library.impl(_kernel.__name__, _kernel, "CompositeExplicitAutograd")
