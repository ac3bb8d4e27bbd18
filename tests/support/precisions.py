"""Shows which precision reaches the kernels: on most devices the results cannot tell."""

from torch.utils._python_dispatch import TorchDispatchMode


class Precisions(TorchDispatchMode):
    """`seen` has the name and the precision of each product that was called."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "fp4" and op._schema.arguments[-1].name == "precision":
            self.seen.add((op._opname, kwargs.get("precision", "exact")))
        return op(*args, **kwargs)


def products_of(function, *args, **kwargs):
    with Precisions() as recorder:
        function(*args, **kwargs)
    return recorder.seen


def precisions_of(function, *args, **kwargs):
    return {precision for _, precision in products_of(function, *args, **kwargs)}
