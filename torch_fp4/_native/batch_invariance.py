"""The switch that makes each row of a product independent of the rest of its batch."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from torch_fp4 import _native
from torch_fp4._native.switch import Request, Switch


@dataclass(eq=False)
class _Call(Request[bool]):
    """The request of a plain call. It becomes a block's if what the call returned is entered."""

    returned: "weakref.ref[batch_invariant] | None" = None


class _Block(Request[bool]):
    """The request of an open block."""


class _Invariance(Switch[bool]):
    def decide(self, requests: Sequence[Request[bool]]) -> bool:
        """Invariance costs only time, so no thread turns it off within another's block."""
        latest = {request.thread: request for request in requests}
        in_blocks = {request.thread for request in requests if isinstance(request, _Block)}
        return requests[-1].value or any(latest[thread].value for thread in in_blocks)


_switch = _Invariance(False, _native.library.torch_fp4_set_batch_invariant)


def is_enabled() -> bool:
    return _switch.value


def _is_final(request: Request[bool]) -> bool:
    return isinstance(request, _Call) and not (request.returned and request.returned())


class batch_invariant:
    """While enabled, a row's result has the same bits whatever else is in the call.

    The setting holds for the whole process from this call on. As a context manager it is withdrawn
    on exit, and blocks in several threads may overlap. A captured CUDA graph keeps the setting that
    it was captured with.
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"enabled must be True or False, got {type(enabled).__name__}")
        self._call = _Call(enabled, returned=weakref.ref(self))
        self._blocks: list[_Block] = []
        with _switch.requests() as requests:
            # Of two plain calls in a row only the second counts, so the list stays short.
            while _is_final(requests[-1]) and _is_final(requests[-2]):
                del requests[-2]
            requests.append(self._call)

    def __enter__(self) -> None:
        with _switch.requests() as requests:
            if self._call in requests:
                requests.remove(self._call)
            self._blocks.append(_Block(self._call.value))
            requests.append(self._blocks[-1])

    def __exit__(self, *exception: object) -> None:
        """Also withdraws the plain calls that this thread made within the block."""
        with _switch.requests() as requests:
            thread = threading.get_ident()
            block = max(reversed(self._blocks), key=lambda block: block.thread == thread)
            self._blocks.remove(block)
            start = requests.index(block)
            requests[start:] = [
                request
                for request in requests[start + 1 :]
                if isinstance(request, _Block) or request.thread != thread
            ]
