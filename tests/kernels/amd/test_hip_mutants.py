"""Breaks the kernels, one line at a time, to show that the wavefront model notices."""

import pytest
import simulate

import build
from torch_fp4 import _native

if not hasattr(_native.library, "torch_fp4_model_gfx"):
    pytest.skip("tests/kernels/amd/simulate.py runs these", allow_module_level=True)

# A header under csrc/hip, a text in it, and what replaces that.
FAULTS = {
    "output rows": ("gemm/kernel.h", "lane() / kGroupRows * 4", "(lane() / kGroupRows ^ 1) * 4"),
    "lane of a scale": ("gemm/units.h", "scales[lane()]};", "scales[lane() ^ 16]};"),
    "barrier in the loop": ("gemm/kernel.h", "__syncthreads();  // the buffers", "//"),
    "barrier before the sums": ("gemm/kernel.h", "__syncthreads();  // the sums take", "//"),
    "wait for the copies": ("gemm/feeds.h", "{ wait_for_copies(); }", "{}"),
}
# Only the bf16 kernels have these lines.
GROUP_FAULTS = {
    "scan of the groups": ("gemm/groups.h", "tile -= from_lane(end_tile, kWaveSize - 1);", ""),
    "rows of a gate": ("gemm/kernel.h", "p.stored_row(std::min", "(std::min"),
}

PROGRAM = """
    from torch_fp4._native import planner
    from torch_fp4._testing.cases import Case

    dense = Case("mxfp4", 3, 32, 1536, quantize_x=True)
    grouped = Case("mxfp4", 6, 8, 32, group_sizes=(2, *[0] * 63, 3), gate="halves")
    try:
        for operands in (dense.build(), grouped.build()):
            for kernel in planner.kernels(planner.CARDS["mi355x"]):
                with planner.force(f"{kernel} k_split=1"):
                    operands.assert_close(operands.run())
        print("right")
    except AssertionError as error:
        print(error)
"""


def mutant(name, header, old, new):
    """Builds the model with a changed copy of the header ahead of the real one."""
    text = (build.SOURCES / "hip" / header).read_text()
    assert text.count(old) == 1
    folder = name.replace(" ", "_")
    copy = simulate.FOLDER / folder / "hip" / header
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_text(text.replace(old, new))

    whole = simulate.library("gfx950")
    unit = "bf16" if name in GROUP_FAULTS else "scaled"
    source, _ = whole.objects.pop(f"gfx950/gemm_{unit}.hip.o")
    command = [*simulate.kernel_command("gfx950", f"-I{simulate.FOLDER / folder}"), "-O0"]
    objects = {f"{folder}/gemm.o": (source, command)} | whole.objects
    return simulate.make(build.Library(f"{folder}.so", whole.linker, objects))


def test_a_harmless_change_passes(fresh_python):
    """The control. It also reaches the code for products too large for one grid."""
    library = mutant("small grids", "common/launch.h", "(1ll << 31) / kBlockThreads", "1")
    assert fresh_python(PROGRAM, TORCH_FP4_LIBRARY=str(library)) == "right"


@pytest.mark.parametrize("fault", FAULTS | GROUP_FAULTS)
def test_a_fault_is_caught(fresh_python, fault):
    library = mutant(fault, *(FAULTS | GROUP_FAULTS)[fault])
    assert "elements are wrong" in fresh_python(PROGRAM, TORCH_FP4_LIBRARY=str(library))
