"""Every CPU instruction set, on shapes that end within each unit of work."""

import dataclasses
from contextlib import contextmanager

import pytest
import torch
from vocabulary import (
    FLOAT_DTYPES,
    FORMATS,
    assert_equal,
    check,
    each_format,
    each_kind,
    each_layout,
)

from torch_fp4._native import cpu
from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

fp4 = torch.ops.fp4
# M alone chooses the method, unless batch invariance is on.
each_method = pytest.mark.parametrize("m", [3, 19], ids=["direct", "blocked"])
each_rule = pytest.mark.parametrize(
    ("format", "rule"), [(format, rule) for format in FORMATS for rule in reference.RULES[format]]
)


@pytest.fixture(params=cpu.isas())
def isa(request):
    with cpu.force_isa(request.param):
        yield request.param


on_each_isa = pytest.mark.usefixtures("isa")


@contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def check_in_float32(format, m, n, k, **options):
    check(Case(format, m, n, k, out_dtype=torch.float32, **options), "cpu")


def test_forcing_an_isa():
    assert (cpu.isas()[0], cpu.isas()[-1]) == ("portable", cpu.isa())
    with cpu.force_isa("portable"):
        assert cpu.isa() == "portable"
    with pytest.raises(ValueError, match=r"expected one of .* got 'mmx'"), cpu.force_isa("mmx"):
        pass
    assert cpu.isa() == cpu.isas()[-1]


def test_the_instruction_set_is_the_one_that_torch_finds():
    if (capability := torch.backends.cpu.get_cpu_capability()) not in ("AVX2", "AVX512"):
        pytest.skip("this CPU has no AVX2")
    assert cpu.isa() == capability.lower()


@on_each_isa
@each_format
def test_every_count_of_rows_in_registers_and_bands(format):
    for m in (*range(1, 27), 191, 192, 193, 385):
        check_in_float32(format, m, 21, 288)


@on_each_isa
@each_format
@each_method
def test_columns_around_panels_and_tiles(format, m):
    for n in (1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 523):
        check_in_float32(format, m, n, 96, w_global_scale="row", bias="row")


@on_each_isa
@each_layout
@pytest.mark.parametrize("m", [1, 3, 6, 9, 19])
def test_k_around_steps_spans_and_sweeps(format, layout, m):
    block = reference.BLOCK_SIZE[format]
    edges = (64, 128, 256, 512, 1280, 4096)
    around = (edge + step for edge in edges for step in (-block, 0, block))
    for k in (0, block, *around):
        check_in_float32(format, m, 19, k, w_scale_layout=layout)


@on_each_isa
@each_layout
@each_method
def test_shuffled_codes_and_tiled_scales(format, layout, m):
    for k in (64, 320, 1344):
        check_in_float32(format, m, 272, k, slices=2, w_layout="aiter", w_scale_layout=layout)


@on_each_isa
@each_format
@each_method
@each_kind
def test_kinds_of_x(format, m, kind):
    case = Case(format, m, 37, 352, slices=3, w_global_scale="slice", bias="row", **kind)
    check(dataclasses.replace(case, x_global_scale="row") if case.has_narrow_x else case, "cpu")


@on_each_isa
@each_format
@pytest.mark.parametrize(("m", "slices"), [(3, 90), (400, None)], ids=["direct", "blocked"])
def test_x_that_takes_several_passes(format, m, slices):
    check_in_float32(format, m, 5, 4096, slices=slices)


@on_each_isa
@pytest.mark.parametrize("gate", [None, "halves", "gpt-oss"])
def test_groups_of_both_methods_in_several_passes(gate):
    sizes = (3, 0, 200, 10, 11, 1, 150, 0, 2)
    check_in_float32("nvfp4", 380, 38, 4096, group_sizes=sizes, gate=gate, bias="row")


@on_each_isa
@each_format
@each_method
def test_nan_scale_stays_in_its_row(format, m):
    """K ends within a vector, which must not reach into the next row."""
    operands = Case(format, m, 21, 96).build()
    operands.w_scale[1::2, 0] = reference.NAN_SCALE[format]
    y = operands.run()
    assert y[:, 1::2].isnan().all()
    operands.assert_close(y)


@on_each_isa
@each_format
@pytest.mark.parametrize("m", [1, 6, 9, 19, 200])
def test_thread_count_changes_no_bit(format, m):
    operands = Case(format, m, 333, 2080, x="float32").build()
    results = []
    for count in (1, 2, 3, 7):
        with threads(count):
            results.append(operands.run())
    operands.assert_close(results[0])
    for result in results[1:]:
        assert_equal(result, results[0])


def test_thread_count_changes_no_bit_of_uneven_groups():
    case = Case("mxfp4", 230, 334, 1056, x="float32", group_sizes=(1, 0, 210, 9), gate="halves")
    operands = case.build()
    with threads(1):
        expected = operands.run()
    with threads(3):
        assert_equal(operands.run(), expected)


def values_around_ties(format):
    """Blocks led by 6, so that their scale is 1, with each tie between codes and its neighbours."""
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]).view(torch.int32)
    values = (ties + torch.arange(-3, 4, dtype=torch.int32).unsqueeze(-1)).view(torch.float32)
    half = torch.cat([torch.full((7, 1), 6.0), values], dim=-1)
    return torch.cat([half, -half], dim=-1).repeat(1, reference.BLOCK_SIZE[format] // 16)


@on_each_isa
@each_rule
@pytest.mark.parametrize("factor", [1.0, 0.3, -7.1, 1e-39, 3e37])
def test_quantize_around_ties(format, rule, factor):
    x, global_scale = values_around_ties(format) * factor, torch.tensor(factor)
    expected = reference.quantize(x, format, global_scale, rule)
    assert_equal(fp4.quantize(x, format, global_scale, rule=rule), expected)


@on_each_isa
@each_rule
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_quantize_random_bits(format, rule, dtype):
    x = torch.randint(256, (150, 288 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    with threads(3):
        assert_equal(fp4.quantize(x, format, rule=rule), reference.quantize(x, format, rule=rule))


@each_format
def test_search_gives_the_same_bytes_on_every_isa(format):
    x, results = torch.randn(300, 544), []
    for name in cpu.isas():
        with cpu.force_isa(name):
            results.append(fp4.quantize(x, format, rule="search"))
    assert not torch.equal(results[0][1], fp4.quantize(x, format)[1])
    assert_equal(results[-1], results[0])


@on_each_isa
@each_format
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_dequantize_every_code_with_every_scale(format, dtype):
    every_byte = torch.arange(256).byte()
    codes = every_byte.repeat(256, 2)[:, :272]
    scale = every_byte[:, None].repeat(1, 544 // reference.BLOCK_SIZE[format])
    values = fp4.dequantize(codes, scale, format=format, dtype=dtype)
    assert_equal(values, reference.dequantize(codes, scale, format).float().to(dtype))
