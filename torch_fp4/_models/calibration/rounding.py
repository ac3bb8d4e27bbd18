"""GPTQ with a search for each block's scale: the codes of least error in a layer's output.

Columns are rounded in turn, and those still to come absorb each one's error. The loop's cost on
a GPU is its launches, seven for each column, so every row, candidate scale and matrix of a batch
goes through it at once.
"""

import torch
from torch import Tensor

from torch_fp4._formats import MXFP4, NVFP4, Format

# Scale bytes to try, relative to the default rule's. The first wins a tie.
_STEPS = {NVFP4: (0, -2, -1, 1, 2, 3, 4, 5, 6, 7), MXFP4: (0, -1, 1)}
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BITS = 0x7F800000
# The last place of this times a power of two is the spacing of the codes from that power up.
_ROUNDER = 1.5 * 2**22


def round_weights(weights: Tensor, hessians: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Codes and scale bytes for q, which makes tr((w - q) H (w - q)ᵀ) small.

    `weights` is float32 [batch, n, k], in units of its global scales. `hessians` is [batch, k, k]
    and positive definite.
    """
    size = format.block_size
    block_order, order = _visiting_order(hessians, size)
    carry, feedback, costs = _factor(hessians, order, size)
    search = _BlockSearch(format, weights.device)

    # Transposed, so that a column is contiguous.
    errors = weights.mT.take_along_dim(order[:, :, None], 1).contiguous()
    codes = torch.empty_like(errors, dtype=torch.uint8)
    scales = torch.empty_like(codes[:, ::size])
    for block, start in enumerate(range(0, errors.shape[1], size)):
        done, here = slice(start), slice(start, start + size)
        wanted = torch.baddbmm(errors[:, here], carry[:, done, here].mT, errors[:, done])
        codes[:, here], scales[:, block], values = search(
            wanted, feedback[:, block], costs[:, here]
        )
        errors[:, here] -= values

    codes, scales = _in_stored_order(codes, order), _in_stored_order(scales, block_order)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


def _visiting_order(hessians: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Of blocks and of columns. The largest inputs go first, with most columns left to help."""
    energy = hessians.diagonal(dim1=1, dim2=2).unflatten(1, (-1, size))
    blocks = energy.sum(2).argsort(dim=1, descending=True, stable=True)[:, :, None]
    within = energy.take_along_dim(blocks, 1).argsort(dim=2, descending=True, stable=True)
    return blocks.squeeze(2), (blocks * size + within).flatten(1)


def _in_stored_order(columns: Tensor, order: Tensor) -> Tensor:
    return columns.take_along_dim(order.argsort(1)[:, :, None], 1).mT.contiguous()


def _factor(hessians: Tensor, order: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """With H = R Rᵀ and R upper triangular, the loss is |(w - q) R|², a sum over columns.

    Returns how the errors of finished blocks move a later block's best values [batch, k, k], how
    a column's error moves the rest of its block [batch, blocks, size, size], and the cost of each
    column's squared error [batch, k]. Only the diagonal blocks of R are inverted.
    """
    backwards = order.flip(1)
    matrices = torch.arange(len(order), device=order.device)[:, None, None]
    root = torch.linalg.cholesky(hessians[matrices, backwards[:, :, None], backwards[:, None]])
    root = root.flip(1, 2)
    by_block = root.unflatten(2, (-1, size))
    diagonal = by_block.unflatten(1, (-1, size)).diagonal(dim1=1, dim2=3).movedim(3, 1)
    identity = torch.eye(size, dtype=root.dtype, device=root.device)
    inverse = torch.linalg.solve_triangular(diagonal, identity, upper=True)
    carry = torch.einsum("mkbi,mbij->mkbj", by_block, inverse).flatten(2)
    feedback = inverse / inverse.diagonal(dim1=2, dim2=3)[..., None]
    return carry, feedback, root.diagonal(dim1=1, dim2=2).square()


class _BlockSearch:
    """Rounds one block of each row under every candidate scale, and keeps each row's best."""

    def __init__(self, format: Format, device: torch.device) -> None:
        self._format = format
        self._steps = torch.tensor(_STEPS[format], device=device)[:, None]
        self._magnitudes = torch.tensor(_MAGNITUDES, device=device)
        every_byte = torch.arange(256, dtype=torch.uint8)
        self._scale_of = every_byte.view(format.scale_dtype).float().to(device)

    def __call__(
        self, wanted: Tensor, feedback: Tensor, costs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The codes, the scale bytes and their values, for `wanted` [batch, size, n]."""
        _, default = torch.ops.fp4.quantize(wanted.mT.contiguous(), self._format.name)
        candidates = (default.mT + self._steps).clamp_(1, self._format.nan_scale - 1)
        scales = self._scale_of[candidates]

        # [size, batch, candidates, n]. A column holds its value, and once rounded its error.
        pending = (wanted.transpose(0, 1)[:, :, None] / scales).contiguous()
        rounded = torch.empty_like(pending)
        shares = feedback.permute(1, 2, 0)[..., None, None]
        for index, (column, result) in enumerate(zip(pending, rounded, strict=True)):
            _round_to_e2m1(column, result)
            column -= result
            pending[index + 1 :].addcmul_(shares[index, index + 1 :], column, value=-1)

        losses = pending.square_().mul_(costs.T[..., None, None]).sum(0)
        # Relative to the first, as the square of an E8M0 scale may leave float32's range.
        best = losses.mul_((scales / scales[:, :1]).square_()).min(1, keepdim=True).indices
        values = rounded.take_along_dim(best[None], 2).squeeze(2).transpose(0, 1)
        magnitudes = torch.bucketize(values.abs().contiguous(), self._magnitudes, out_int32=True)
        codes = magnitudes.add_(values < 0, alpha=8)
        return codes, candidates.gather(1, best).squeeze(1), values * scales.gather(1, best)


def _round_to_e2m1(values: Tensor, out: Tensor) -> None:
    torch.clamp(values, -6, 6, out=out)
    power = (out.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=1)
    out.add_(power, alpha=_ROUNDER).sub_(power, alpha=_ROUNDER)
