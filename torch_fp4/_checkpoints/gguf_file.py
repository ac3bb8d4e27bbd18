"""`load_gguf`: the NVFP4 and MXFP4 tensors of a GGUF file, in our byte order."""

import os
from typing import Any

import torch
from torch import Tensor

from torch_fp4._checkpoints import scales
from torch_fp4._formats import FORMATS, NVFP4, Format
from torch_fp4._quantized import Quantized

# A GGUF record holds this many scale bytes, then the codes of as many blocks.
_BLOCKS_PER_RECORD = {"nvfp4": 4, "mxfp4": 1}


def load_gguf(path: str | os.PathLike[str]) -> dict[str, Quantized]:
    """Read the NVFP4 and MXFP4 tensors of a GGUF file, by name. They stay packed.

    Tensors of other types are left out. An NVFP4 tensor's `.scale` becomes its global scale:
    a scalar, or `[E, 1]` for a stack of experts.
    """
    try:
        from torch_fp4._checkpoints.gguf_header import read_tensors
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "reading GGUF files needs gguf: pip install 'torch_fp4[gguf]'", name="gguf"
        ) from error
    tensors, loaded = read_tensors(path), {}
    for name, tensor in tensors.items():
        if format := FORMATS.get(tensor.tensor_type.name.lower()):
            codes, scale = _unpack(torch.tensor(tensor.data), format)
            scales.check_block_scales(f"{name} in {path}", scale, format.name)
            global_scale = None
            if stored := tensors.get(f"{name.removesuffix('.weight')}.scale"):
                global_scale = _read_global_scale(stored, f"{stored.name} in {path}", codes)
            elif format is NVFP4:
                global_scale = torch.ones((), dtype=torch.float32)
            loaded[name] = Quantized(codes, scale, global_scale, format.name)
    if not loaded:
        types = sorted({tensor.tensor_type.name for tensor in tensors.values()})
        raise ValueError(f"{path} has no NVFP4 or MXFP4 tensor; its types are {types}")
    return loaded


def _unpack(raw: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    blocks, block_bytes = _BLOCKS_PER_RECORD[format.name], format.block_size // 2
    record_bytes = blocks * (1 + block_bytes)
    records = raw.unflatten(-1, (raw.shape[-1] // record_bytes, record_bytes))
    packed = records[..., blocks:].unflatten(-1, (blocks, block_bytes))
    # The low nibbles are the first half of a block, and the high ones the second.
    nibbles = torch.cat([packed & 0xF, packed >> 4], dim=-1).flatten(-3)
    codes = nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)
    return codes, records[..., :blocks].flatten(-2).contiguous()


def _read_global_scale(stored: Any, where: str, codes: Tensor) -> Tensor:
    experts = len(codes) if codes.dim() == 3 else 1
    if stored.tensor_type.name != "F32" or stored.data.size not in (1, experts):
        raise ValueError(
            f"{where} must be F32 with one value, or one for each expert, "
            f"got {stored.tensor_type.name} with {stored.n_elements}"
        )
    values = torch.from_numpy(stored.data.astype("float32"))
    scales.check_global_scale(where, values)
    return values.reshape(() if values.numel() == 1 else (experts, 1))
