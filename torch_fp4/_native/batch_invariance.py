"""The switch that makes each row of a product independent of the rest of its batch."""

from torch_fp4 import _native


class batch_invariant:
    """While enabled, a row's result has the same bits whatever else is in the call.

    The setting holds for the whole process from this call on. As a context manager it puts the
    previous one back on exit. A captured CUDA graph keeps the setting that it was captured with.
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"enabled must be True or False, got {type(enabled).__name__}")
        self._enabled = enabled
        self._previous = _native.library.torch_fp4_set_batch_invariant(enabled)

    def __enter__(self) -> None:
        _native.library.torch_fp4_set_batch_invariant(self._enabled)  # it may be entered again

    def __exit__(self, *exception: object) -> None:
        _native.library.torch_fp4_set_batch_invariant(self._previous)
