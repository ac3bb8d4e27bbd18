"""`load_gguf`, against the gguf package's own decoder."""

import struct

import pytest
import torch
from conftest import GOLDEN
from mutations import capped
from vocabulary import assert_equal, each_format

from torch_fp4 import load_gguf

gguf = pytest.importorskip("gguf")

RECORD_BYTES = {"nvfp4": 36, "mxfp4": 17}


def records(format, *rows):
    """Two records a row, with random codes and valid scales."""
    raw = torch.randint(256, (*rows, 2, RECORD_BYTES[format]), dtype=torch.uint8)
    raw[..., : 4 if format == "nvfp4" else 1].random_(100, 127)
    return raw.flatten(-2)


def write(path, format, endianess=gguf.GGUFEndian.LITTLE, **tensors):
    writer = gguf.GGUFWriter(path, "llama", endianess=endianess)
    writer.add_custom_alignment(32)
    writer.add_token_list(["a", "bc"])
    writer.add_token_scores([0.5, 1.5])
    for name, tensor in tensors.items():
        type = gguf.GGMLQuantizationType[format.upper()] if tensor.dtype == torch.uint8 else None
        writer.add_tensor(f"blk.0.up.{name}", tensor.numpy(), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def decoded(raw, format):
    type = gguf.GGMLQuantizationType[format.upper()]
    return torch.from_numpy(gguf.quants.dequantize(raw.numpy(), type))


def test_golden_file(load_golden):
    expected, loaded = load_golden("gguf/expected", "cpu"), load_gguf(GOLDEN / "gguf/tensors.gguf")
    up = loaded.pop("blk.0.ffn_up.weight")
    assert_equal(up.codes, expected["source.blk.0.ffn_up.packed"])
    assert_equal(up.scale, expected["source.blk.0.ffn_up.scales"])
    assert_equal(up.global_scale, expected["source.blk.0.ffn_up.global_scale"][0])
    assert sorted(loaded) == ["blk.0.attn_q.weight", "blk.0.ffn_down_exps.weight"]
    for name, weight in loaded.items():
        assert_equal(weight.dequantize(), expected[f"dequant.{name}"])


@each_format
@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_values(format, order, tmp_path):
    raw = records(format, 5)
    loaded = load_gguf(write(tmp_path / "a.gguf", format, order, weight=raw, bias=torch.ones(5)))
    assert list(loaded) == ["blk.0.up.weight"]
    assert_equal(loaded["blk.0.up.weight"].dequantize(), decoded(raw, format))


def test_a_global_scale_for_each_expert(tmp_path):
    raw, scale = records("nvfp4", 3, 3), torch.tensor([1.0, 2.0, 4.0])
    (weight,) = load_gguf(write(tmp_path / "a.gguf", "nvfp4", weight=raw, scale=scale)).values()
    assert_equal(weight.dequantize(), decoded(raw, "nvfp4") * scale[:, None, None])


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": records("nvfp4", 2).fill_(0x7F)}, r"up\.weight in .*a\.gguf has a NaN"),
        ({"weight": records("nvfp4", 2), "scale": torch.zeros(1)}, r"up\.scale .* positive"),
        ({"weight": records("nvfp4", 2), "scale": torch.ones(2)}, r"up\.scale .* one value"),
        ({"weight": torch.ones(2, 64)}, r"no NVFP4 or MXFP4 tensor; its types are \['F32'\]"),
    ],
)
def test_bad_tensors(tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_gguf(write(tmp_path / "a.gguf", "nvfp4", **tensors))


@pytest.mark.parametrize("kept", [0, 3, 30, 100, -40])
def test_cut_off_file(kept, tmp_path):
    path = write(tmp_path / "a.gguf", "mxfp4", weight=records("mxfp4", 8))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"a\.gguf is cut off"):
        load_gguf(path)


def header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def array_of(type, count):
    fields = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[type], count
    return header(0, 1, struct.pack("<QcIIQ", 1, b"a", *fields))


def tensor_at_zero(name, rows, columns=32):
    return struct.pack("<QcIQQIQ", 1, name, 2, columns, rows, gguf.GGMLQuantizationType.MXFP4, 0)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (header(2**16 + 1, 0), "has 65537 tensors, over the limit of 65536"),
        (header(0, 2**16 + 1), "has 65537 keys, over the limit of 65536"),
        (header(0, 1, struct.pack("<Q", 2**27)), "has a header over the limit"),
        (array_of("UINT8", 2**27), "has a header over the limit"),
        (array_of("STRING", 2**24), "has a header over the limit"),
        (array_of("FLOAT32", 2**60), "is cut off"),
        (header(1, 0, tensor_at_zero(b"a", 2**62, columns=0)), "has an impossible shape"),
        (array_of("ARRAY", 1), "has an array of arrays"),
        (header(2, 0, tensor_at_zero(b"a", 10**7) + tensor_at_zero(b"b", 10**7)), "overlap"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_limits(start, message, tmp_path):
    with (tmp_path / "a.gguf").open("wb") as file:
        file.write(start)
        file.truncate(2**28)
    with pytest.raises(ValueError, match=rf"a\.gguf .*{message}"), capped():
        load_gguf(file.name)
