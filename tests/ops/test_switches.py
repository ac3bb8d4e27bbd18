"""Settings of the whole process, under blocks that overlap in several threads."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from torch_fp4 import batch_invariant
from torch_fp4._dispatch import routes
from torch_fp4._native import batch_invariance, cpu, planner, route_mode
from torch_fp4._testing.cases import Case

OPERANDS = Case("nvfp4", 17, 64, 512, x="float32").build()
AMD_KERNEL = planner.kernels(planner.CARDS["mi355x"])[-1]


def is_invariant():
    """On a CPU, one row and many are otherwise summed in different orders."""
    return torch.equal(OPERANDS.run()[:1], OPERANDS.run(x=OPERANDS.x[:1]))


def plans():
    cards = planner.CARDS["h100"], planner.CARDS["mi355x"]
    return [planner.describe("nvfp4", 1, 4096, 4096, card=card) for card in cards]


@pytest.fixture
def open_in_a_thread():
    """Enters `make(*arguments)` in a new thread, and returns a function that leaves it there."""
    with ExitStack() as threads:

        def open_block(make, *arguments):
            thread, block = threads.enter_context(ThreadPoolExecutor(1)), ExitStack()
            threads.callback(lambda: thread.submit(block.close).result())
            thread.submit(lambda: block.enter_context(make(*arguments))).result()
            return lambda: thread.submit(block.close).result()

        yield open_block


@pytest.mark.parametrize(
    ("force", "first", "second", "observe"),
    [
        (batch_invariant, True, True, is_invariant),
        (batch_invariant, False, True, is_invariant),
        (planner.force, "mma rows=32", "mma rows=64", plans),
        (planner.force, "mma", AMD_KERNEL, plans),
        (planner.force, "mma", "mma", lambda: routes.names(100)),
        (route_mode.force, "always", "off", lambda: routes.offers(100)),
        (cpu.force_isa, "portable", "portable", cpu.isa),
    ],
)
def test_overlapping_blocks(open_in_a_thread, force, first, second, observe):
    usual = observe()
    with force(second):
        within_second = observe()
    if force is cpu.force_isa and len(cpu.isas()) == 1:
        pytest.skip("this machine has one instruction set")
    assert within_second != usual

    leave_first, leave_second = open_in_a_thread(force, first), open_in_a_thread(force, second)
    assert observe() == within_second
    leave_first()
    assert observe() == within_second
    leave_second()
    assert observe() == usual


def test_no_thread_turns_invariance_off_within_anothers_block(open_in_a_thread):
    leave = open_in_a_thread(batch_invariant)
    with batch_invariant(False):
        assert is_invariant()
        leave()
        assert not is_invariant()


def test_a_block_undoes_its_own_threads_calls_alone():
    with batch_invariant(False):
        batch_invariant(True)
        assert is_invariant()
    assert not is_invariant()
    try:
        with batch_invariant(False), ThreadPoolExecutor(1) as thread:
            thread.submit(batch_invariant, True).result()
        assert is_invariant()
    finally:
        batch_invariant(False)


def test_blocks_may_be_made_before_they_are_entered():
    first, second = batch_invariant(), batch_invariant()
    with second, first:
        assert is_invariant()
    assert not is_invariant()


@pytest.mark.parametrize("shared", [False, True], ids=["own_blocks", "one_object"])
def test_many_threads(shared):
    block, interval = batch_invariant() if shared else None, sys.getswitchinterval()

    def work(_):
        for _ in range(300):
            with block or batch_invariant():
                assert batch_invariance.is_enabled()

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert not is_invariant()


def test_plain_calls_do_not_pile_up():
    for enabled in (True, False) * 100:
        batch_invariant(enabled)
    with batch_invariance._switch.requests() as requests:
        assert len(requests) < 10


def test_a_refused_plan_changes_nothing():
    with planner.force("mma rows=32"):
        forced = plans()
        with pytest.raises(ValueError, match="got 'mmma'"), planner.force("mmma"):
            pass
        assert plans() == forced
