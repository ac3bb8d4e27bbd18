"""Under `batch_invariant`, a row has the same bits alone and in any company."""

import dataclasses
import threading

import pytest
import torch
from vocabulary import WEIGHT_ONLY_KINDS, assert_equal, each_format, each_kind, each_of

import torch_fp4
from torch_fp4._testing.cases import Case

BATCHES = (2, 17, 300)
# A float32 result shows the last bit of every sum.
OPTIONS = {"w_global_scale": "row", "bias": "row", "out_dtype": torch.float32}
# What to add to a scale's byte to make it about a thousand times larger.
LOUDER_SCALE = {"nvfp4": 0x46, "mxfp4": 10}

each_size = pytest.mark.parametrize(
    ("device", "n", "k"),
    [
        ("cpu", 24, 96),
        ("cpu", 70, 4640),
        *(
            pytest.param("cuda", n, k, marks=pytest.mark.cuda)
            for n, k in [(24, 96), (70, 4640), (4096, 4096)]
        ),
    ],
)


@pytest.fixture(autouse=True)
def _enabled():
    with torch_fp4.batch_invariant():
        yield


def ending_in_quiet_row(case, device):
    """Operands whose rows of x are all about a thousand times larger than the last."""
    operands = case.build(device)
    if case.x == "packed":
        operands.x_scale[..., :-1, :] += LOUDER_SCALE[case.format]
        return operands
    x, largest = operands.x.float(), torch.finfo(operands.x.dtype).max
    x[..., :-1, :] *= 1000
    return dataclasses.replace(operands, x=x.clamp(-largest, largest).to(operands.x.dtype))


def with_x(operands, index, **changes):
    """The operands with x and its scales indexed, and with changes to the case."""
    x_scale = None if operands.x_scale is None else operands.x_scale[index]
    case = dataclasses.replace(operands.case, **changes)
    return dataclasses.replace(operands, case=case, x=operands.x[index], x_scale=x_scale)


def assert_last_row_is_invariant(operands):
    alone = with_x(operands, slice(-1, None), m=1)
    expected = alone.run()
    alone.assert_close(expected)
    for m in BATCHES:
        assert_equal(with_x(operands, slice(-m, None), m=m).run()[-1:], expected)
    return expected[0]


@each_format
@each_kind
@each_size
def test_gemm_and_gemv(format, kind, device, n, k):
    operands = ending_in_quiet_row(Case(format, max(BATCHES), n, k, **kind, **OPTIONS), device)
    expected = assert_last_row_is_invariant(operands)
    assert_equal(with_x(operands, -1, m=1, op="gemv").run(), expected)


@each_format
@each_kind
@each_size
def test_slices(format, kind, device, n, k):
    operands = ending_in_quiet_row(Case(format, 17, n, k, 3, **kind, **OPTIONS), device)
    weight = {
        name: getattr(operands, name)[1] for name in ("w", "w_scale", "w_global_scale", "bias")
    }
    expected = with_x(operands, (1, slice(-1, None))).run(**weight)[0]
    assert_equal(operands.run()[1, -1], expected)
    assert_equal(operands.run(streams=2)[1, -1], expected)
    assert_equal(with_x(operands, (slice(None), -1), m=1, op="gemv").run()[1], expected)


@each_format
@each_size
def test_slices_of_different_alignment(format, device, n, k):
    operands = Case(format, 5, n, k, 2, out_dtype=torch.float32).build(device)
    w = operands.w.new_empty(2, n * k // 2 + 8)[:, :-8].view_as(operands.w).copy_(operands.w)
    together = operands.run(w=w)
    for i in range(2):
        alone = operands.run(x=operands.x[i], w=w[i], w_scale=operands.w_scale[i])
        assert_equal(together[i], alone)


@each_format
@pytest.mark.parametrize("gate", ["halves", "gpt-oss"])
@each_size
def test_swiglu(format, gate, device, n, k):
    case = Case(format, max(BATCHES), n, k, gate=gate, **OPTIONS)
    assert_last_row_is_invariant(ending_in_quiet_row(case, device))


@each_of(WEIGHT_ONLY_KINDS)
@pytest.mark.parametrize(("format", "gate"), [("nvfp4", None), ("mxfp4", "gpt-oss")])
@each_size
def test_routing(kind, format, gate, device, n, k):
    case = Case(format, max(BATCHES), n, k, group_sizes=(0, 1, 0), gate=gate, **kind, **OPTIONS)
    operands = ending_in_quiet_row(case, device)
    alone = with_x(operands, slice(-1, None), m=1)
    expected = alone.run()
    alone.assert_close(expected)
    # The quiet row is always the last of the middle group.
    for before, beside, after in [(0, 1, 0), (1, 0, 0), (8, 3, 5), (0, 299, 0), (150, 0, 149)]:
        ends = [before, before + beside + 1, before + beside + 1 + after]
        x = operands.x[-ends[2] :].roll(-after, 0)
        actual = operands.run(x=x, offsets=operands.offsets.new_tensor(ends))
        assert_equal(actual[ends[1] - 1], expected[0])


def is_invariant():
    """On a CPU, one row and many are otherwise summed in different orders."""
    operands = Case("nvfp4", 17, 64, 512, x="float32").build()
    return torch.equal(operands.run()[:1], operands.run(x=operands.x[:1]))


def test_the_switch_is_a_call_and_a_context():
    torch_fp4.batch_invariant(False)
    assert not is_invariant()
    with torch_fp4.batch_invariant():
        with pytest.raises(KeyError), torch_fp4.batch_invariant(enabled=False):
            raise KeyError
        assert is_invariant()
    assert not is_invariant()


def test_a_context_can_be_entered_again():
    torch_fp4.batch_invariant(False)
    context = torch_fp4.batch_invariant()
    for _ in range(2):
        with context:
            assert is_invariant()
        assert not is_invariant()


def test_the_switch_holds_for_every_thread():
    answers = []
    thread = threading.Thread(target=lambda: answers.append(is_invariant()))
    thread.start()
    thread.join()
    assert answers == [True]


def test_the_switch_takes_only_a_bool():
    with pytest.raises(TypeError, match="enabled must be True or False, got function"):
        torch_fp4.batch_invariant(is_invariant)  # as if it were a decorator
