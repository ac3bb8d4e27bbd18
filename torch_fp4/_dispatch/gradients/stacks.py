"""`grad @ w` for all groups at once, by torch's grouped product, a few columns of w at a time.

Nothing is padded, and the launches are few. But that product rounds its float32 sums to bfloat16,
so it serves only where that is the one rounding: a bfloat16 result with no global scale.
"""

import torch
from torch import Tensor

from torch_fp4._dispatch.gradients import groups, tiles
from torch_fp4._dispatch.gradients.slabs import Weight

_COLUMN_MULTIPLE = 64  # whole blocks of either format
# torch's limits: its kernel loads rows by TMA, and one thread block prepares the groups.
_ROW_ALIGNMENT_BYTES, _GROUP_LIMIT = 16, 1024


def _has_kernel(device: torch.device) -> bool:
    """On other cards torch may read the offsets on the host."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device)[0] == 9


def slab_width(grad: Tensor, weight: Weight, dtype: torch.dtype) -> int:
    """The columns that fit the scratch memory, or 0 if this way cannot serve."""
    count, n, _ = weight.codes.shape
    is_exact = grad.dtype == dtype == torch.bfloat16 and weight.global_scale is None
    is_accepted = count < _GROUP_LIMIT and n * grad.itemsize % _ROW_ALIGNMENT_BYTES == 0
    if not (is_exact and is_accepted and _has_kernel(grad.device)):
        return 0
    columns = tiles._SCRATCH_BYTES // ((count * n + len(grad)) * grad.itemsize)
    return columns - columns % _COLUMN_MULTIPLE


def multiply(grad: Tensor, weight: Weight, offsets: Tensor, width: int, out: Tensor) -> None:
    if grad.stride() != (grad.shape[1], 1) or grad.data_ptr() % _ROW_ALIGNMENT_BYTES:
        grad = grad.clone(memory_format=torch.contiguous_format)
    ends, everything = groups.bounds(offsets, len(grad))[1:].int(), slice(None)
    for columns in tiles._spans(out.shape[1], width):
        slab = weight.slab(everything, everything, columns, torch.bfloat16)
        out[:, columns] = torch.nn.functional.grouped_mm(grad, slab, offs=ends)
        del slab  # before the next is made
    # torch leaves the rows of no group unwritten.
    out.masked_fill_(torch.arange(len(grad), device=grad.device)[:, None] >= ends[-1], 0)
