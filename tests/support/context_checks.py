"""Runs every kind of kernel in a CUDA context other than the primary one.

Use it in a process of its own: a fault here would spoil the other tests.
"""

import ctypes
from contextlib import contextmanager, nullcontext

import torch
from torch.cuda.green_contexts import GreenContext

from torch_fp4._native import planner
from torch_fp4._testing.cases import Case


def driver(name, *arguments):
    status = ctypes.CDLL("libcuda.so.1")[name](*arguments)
    assert status == 0, f"{name} gave {status}"


def current_context():
    context = ctypes.c_void_p()
    driver("cuCtxGetCurrent", ctypes.byref(context))
    return context.value


@contextmanager
def green_context():
    context = GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
    yield
    context.pop_context()
    torch.cuda.synchronize()


@contextmanager
def green_stream():
    context = GreenContext.create(num_sms=16, device_id=0)
    with torch.cuda.stream(context.Stream()):
        yield
    torch.cuda.synchronize()


@contextmanager
def created_context():
    """It shares no memory with the primary one, so torch must keep none from either."""
    context = ctypes.c_void_p()
    torch.cuda.empty_cache()
    driver("cuCtxCreate_v2", ctypes.byref(context), 0, 0)
    yield
    torch.cuda.empty_cache()
    driver("cuCtxDestroy_v2", context)


def calls():
    """The plan to force, the case, and the number of side streams."""
    for m in (1, 16, 300):
        yield None, Case("mxfp4", m, 264, 2048, quantize_x=True), 0
        for streams in (0, 2):
            yield None, Case("nvfp4", m, 136, 4096, slices=3), streams
    for family in {kernel.split()[0] for kernel in planner.kernels(planner.current_card())}:
        yield family, Case("mxfp4", 1 if family == "gemv" else 8, 136, 512, quantize_x=True), 0
        yield family, Case("mxfp4", 8, 136, 512), 0
    yield "k_split=8", Case("nvfp4", 64, 136, 4096), 0  # on Hopper, the largest cluster


def multiply(plan, operands, streams):
    """The weight arrives late and is wiped at once, so work that strays reads the wrong one."""
    given = operands.arguments().items()
    arguments = {name: each.cuda() if torch.is_tensor(each) else each for name, each in given}
    w, context = torch.zeros_like(arguments["w"]), current_context()
    with planner.force(plan) if plan else nullcontext():
        operands.op(**arguments, streams=streams).cpu()  # loading a kernel waits for the device
        torch.cuda._sleep(10_000_000)
        w.copy_(arguments["w"])
        result = operands.op(**arguments | {"w": w}, streams=streams).clone()
        w.zero_()
    assert current_context() == context, f"{operands.case} changed the context"
    return result.cpu()


def check(surroundings):
    problems = [(plan, case.build(), streams) for plan, case, streams in calls()]
    expected = [multiply(*problem) for problem in problems]
    for _ in range(2):  # the second context may get the handle of the first
        with surroundings():
            results = [multiply(*problem) for problem in problems]
        for (plan, operands, _), result, usual in zip(problems, results, expected, strict=True):
            assert torch.equal(result, usual), f"{operands.case} differs under {plan}"
    for problem, usual in zip(problems, expected, strict=True):
        assert torch.equal(multiply(*problem), usual)
        if not problem[1].case.has_narrow_x:
            problem[1].assert_close(usual)
