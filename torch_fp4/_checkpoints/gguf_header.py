"""The gguf package's reader, held to limits: by itself it believes every count in a file."""

import math
import os
import struct
from typing import Any

import gguf

# A vocabulary of a quarter of a million tokens takes about an eighth of this.
_MAX_HEADER_BYTES = 128 * 2**20
_MAX_ENTRIES = 2**16


class _LimitError(Exception):
    pass


class _Reader(gguf.GGUFReader):
    def _build_fields(self, offs: int, count: int) -> int:
        _check_count(count, "keys")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        _check_count(count, "tensors")
        return super()._build_tensor_info(offs, count)

    def _get_str(self, offset: int) -> Any:
        length, text = super()._get_str(offset)
        self._check_in_header(offset + length.nbytes + int(length[0]))
        return length, text

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Steps over arrays. We need none, and the package makes an object of every element."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        order = "<" if self.endianess == gguf.GGUFEndian.LITTLE else ">"
        opening, length = struct.Struct(f"{order}IQ"), struct.Struct(f"{order}Q")
        data = self.data.data
        type, count = opening.unpack_from(data, orig_offs)
        end = orig_offs + opening.size
        if type == gguf.GGUFValueType.ARRAY:
            raise _LimitError("an array of arrays")
        if type == gguf.GGUFValueType.STRING:
            self._check_in_header(end + count * length.size)
            for _ in range(count):
                end += length.size + length.unpack_from(data, end)[0]
        else:
            end += count * self.gguf_scalar_to_np[gguf.GGUFValueType(type)]().nbytes
        self._check_in_header(end)
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]

    def _check_in_header(self, end: int) -> None:
        if end > self.data.size:
            raise ValueError(f"its header reaches byte {end} of {self.data.size}")
        if end > _MAX_HEADER_BYTES:
            raise _LimitError(f"a header over the limit of {_MAX_HEADER_BYTES} bytes")


def _check_count(count: int, things: str) -> None:
    if count > _MAX_ENTRIES:
        raise _LimitError(f"{count} {things}, over the limit of {_MAX_ENTRIES}")


def read_tensors(path: str | os.PathLike[str]) -> dict[str, gguf.ReaderTensor]:
    """The tensors by name, with their data mapped."""
    try:
        reader = _Reader(os.path.expanduser(path))
    except _LimitError as error:
        raise ValueError(f"{path} has {error}") from None
    except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        raise ValueError(f"{path} is cut off, or is not a GGUF file: {error}") from None
    # Each is copied, so tensors that share their bytes would multiply the file's size.
    if sum(tensor.data.nbytes for tensor in reader.tensors) > reader.data.size:
        raise ValueError(f"{path} has tensors that overlap, and add up to more than its size")
    for tensor in reader.tensors:
        # The file's size does not bound the other dimensions of an empty tensor.
        if math.prod(filter(None, tensor.data.shape)) > reader.data.size:
            raise ValueError(f"{tensor.name} in {path} has an impossible shape, {tensor.shape}")
    return {tensor.name: tensor for tensor in reader.tensors}
