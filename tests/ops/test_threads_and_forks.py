"""Every op from several threads at once, and in forked children."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from vocabulary import GROUPED_AND_GATED, KINDS, assert_equal

from torch_fp4._testing import reference
from torch_fp4._testing.cases import Case

fp4 = torch.ops.fp4


def test_threads_mix_every_op(device):
    """Each thread takes them in another order, and first makes a call that is refused."""
    options = [*GROUPED_AND_GATED.values(), KINDS["bfloat16"], KINDS["quantize_x"]]
    problems = [Case("mxfp4", 64, 136, 1184, **each).build(device) for each in options]
    x, start = problems[0].x, Barrier(4)
    calls = [operands.run for operands in problems]
    calls.append(lambda: fp4.dequantize(*fp4.quantize(x, "mxfp4")))

    def work(thread):
        start.wait()
        with pytest.raises(ValueError, match=f"got 'fp{thread}'"):
            fp4.quantize(x, f"fp{thread}")
        order = [(thread + step) % len(calls) for step in range(4 * len(calls))]
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [(index, calls[index]().cpu()) for index in order]

    *alone, rounded = [call().cpu() for call in calls]
    for operands, result in zip(problems, alone, strict=True):
        operands.assert_close(result.to(device))
    assert_equal(
        rounded.double(), reference.dequantize(*reference.quantize(x.cpu(), "mxfp4"), "mxfp4")
    )
    with ThreadPoolExecutor(start.parties) as pool:
        for results in pool.map(work, range(start.parties)):
            for index, result in results:
                assert_equal(result, [*alone, rounded][index])


def test_forked_children(device, fresh_python):
    """One is forked after the import, and one after a call that has started torch's threads."""
    program = f"""
        import os, signal, torch, torch_fp4

        torch.set_num_threads(1)
        x = torch.ones(16, 1024)
        w = torch.full((512, 512), 0x22, dtype=torch.uint8)
        w_scale = torch.full((512, 32), 127, dtype=torch.uint8)
        torch.set_num_threads(2)

        def report(device):
            y = torch.ops.fp4.gemm(*(tensor.to(device) for tensor in (x, w, w_scale)))
            print(*set(y.flatten().tolist()), flush=True)

        def report_from_a_child():
            if os.fork() == 0:
                signal.alarm(120)
                report({device!r})
                os._exit(0)
            assert os.wait()[1] == 0

        report_from_a_child()
        report("cpu")
        report_from_a_child()
    """
    assert fresh_python(program).split() == ["1024.0"] * 3
