"""A setting of the whole process that blocks change for a while, in any thread and any order.

A block that saved the old value and put it back would, when two overlap, undo the other's change
and leave its own behind. So each block makes a request, and withdraws that one alone.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Value = TypeVar("Value")


@dataclass(eq=False)
class Request(Generic[Value]):
    value: Value
    thread: int = field(default_factory=threading.get_ident)


class Switch(Generic[Value]):
    """The latest request that still stands decides. `apply` tells the native library."""

    def __init__(self, default: Value, apply: Callable[[Value], object]) -> None:
        self.value = default
        self._requests = [Request(default)]
        self._apply = apply
        self._lock = threading.RLock()

    @contextmanager
    def hold(self, value: Value) -> Iterator[None]:
        """`apply` may refuse the value by raising."""
        request = Request(value)
        try:
            with self.requests() as requests:
                requests.append(request)
            yield
        finally:
            with self.requests() as requests:
                requests.remove(request)

    @contextmanager
    def requests(self) -> Iterator[list[Request[Value]]]:
        """The standing requests, oldest first, to be changed within the block."""
        with self._lock:
            yield self._requests
            self.value = self.decide(self._requests)
            self._apply(self.value)

    def decide(self, requests: Sequence[Request[Value]]) -> Value:
        return requests[-1].value
