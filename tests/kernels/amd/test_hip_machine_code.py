"""Reads the machine code in the built HIP library. It needs ROCm's tools, but no GPU."""

import functools
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

import build
import toolchains
from torch_fp4 import _native
from torch_fp4._native import planner

LIBRARY = Path(_native.library._name.removesuffix(".so").removesuffix("_hip") + "_hip.so")
ROCM = toolchains.find_rocm()
if not (ROCM and LIBRARY.exists()):
    pytest.skip("torch_fp4 was built without ROCm", allow_module_level=True)

SCALED_MFMA = "v_mfma_scale_f32_16x16x128_f8f6f4"
READS_CODES, WRITES_CODES = r"v_cvt_scalef32_pk_\w+_fp4", r"v_cvt_scalef32_pk_fp4_\w+"
each_card = pytest.mark.parametrize("card", toolchains.AMD_ARCHITECTURES)


class Instruction(NamedTuple):
    address: int
    name: str
    operands: list[str]

    @property
    def branch_target(self):
        if not self.name.startswith(("s_branch", "s_cbranch")):
            return None
        words = (int(self.operands[0]) + 2**15) % 2**16 - 2**15
        return self.address + 4 + 4 * words

    @property
    def selected_byte(self):
        """Of the word of codes that a conversion reads or writes. The low bit comes first."""
        bits = re.search(r"op_sel:\[(.*?)\]", self.operands[-1])
        bits = [int(bit) for bit in bits[1].split(",")] if bits else [0] * 4
        low, high = bits[:2] if self.name.endswith("_fp4") else bits[2:]
        return low + 2 * high

    @property
    def changes_the_mask(self):
        return "saveexec" in self.name or "cmpx" in self.name or self.operands[0].startswith("exec")


def llvm(tool, *arguments):
    return subprocess.check_output([Path(ROCM.clang).with_name(tool), *arguments], text=True)


@functools.cache
def disassemble(code_object):
    """The instructions of each kernel, by its name."""
    parts = re.split(r"^\w+ <(.*)>:$", llvm("llvm-objdump", "-dC", code_object), flags=re.MULTILINE)
    line = re.compile(r"^\t(\w+) ?(.*?) *// (\w+):", re.MULTILINE)
    return {
        kernel: [
            Instruction(int(at, 16), name, rest.split(", "))
            for name, rest, at in line.findall(text)
        ]
        for kernel, text in zip(parts[1::2], parts[2::2], strict=True)
        if kernel != ".text"  # lld 20 pads the start of the section
    }


def masked_scaled_mfmas(code):
    """Those that some path reaches after a change of the lane mask, even one that is undone."""
    position = {instruction.address: i for i, instruction in enumerate(code)}
    pending = [i for i, instruction in enumerate(code) if instruction.changes_the_mask]
    reached = set()
    while pending:
        i = pending.pop()
        if i in reached:
            continue
        reached.add(i)
        if code[i].name not in ("s_branch", "s_endpgm"):
            pending.append(i + 1)
        if code[i].branch_target is not None:
            pending.append(position[code[i].branch_target])
    return [code[i] for i in reached if code[i].name == SCALED_MFMA]


@pytest.fixture(scope="module")
def code_objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code_objects")
    llvm("llvm-objdump", "--offloading", shutil.copy(LIBRARY, folder))
    return {card: sorted(folder.glob(f"*amdhsa*{card}*")) for card in toolchains.AMD_ARCHITECTURES}


@pytest.fixture
def kernels(code_objects):
    def named(card, pattern):
        every = {
            name: code for each in code_objects[card] for name, code in disassemble(each).items()
        }
        found = {name: code for name, code in every.items() if re.search(pattern, name)}
        assert found, list(every)
        return found

    return named


@pytest.mark.parametrize(
    ("card", "pattern", "instruction"),
    [
        ("gfx950", "gemm_kernel<.*ScaledUnit", SCALED_MFMA),
        ("gfx950", r"gemm_kernel<.*ScaledUnit.*Feed\)0", "v_cvt_scalef32_pk_fp4_bf16"),
        ("gfx950", "gemm_kernel<.*Bf16Unit", "v_mfma_f32_16x16x32_bf16"),
        ("gfx950", r"gemm_kernel<.*Format\)0", "v_cvt_scalef32_pk_f32_fp4"),
        ("gfx950", r"gemm_kernel<.*Format\)1", "v_cvt_scalef32_pk_bf16_fp4"),
        ("gfx950", r"gemm_kernel<.*Feed\)2", "global_load_lds_dwordx4"),
        ("gfx950", r":quantize_kernel<.*Format\)1", "v_cvt_scalef32_pk_fp4_f32"),
        ("gfx950", "stage_kernel<.*ScaledUnit", "v_cvt_scalef32_pk_fp4_f32"),
        ("gfx950", "dequantize_kernel", "v_cvt_scalef32_pk_f32_fp4"),
        ("gfx942", "gemm_kernel<.*Bf16Unit", "v_mfma_f32_16x16x16_bf16"),
        ("gfx942", r"gemm_kernel<.*Bf16Unit.*Feed\)2", "global_load_lds_dword"),
    ],
)
def test_native_instructions(kernels, card, pattern, instruction):
    for name, code in kernels(card, pattern).items():
        assert instruction in {each.name for each in code}, name


def test_every_planned_kernel_was_built(kernels):
    planned = [name.split()[0] for name in planner.kernels(planner.CARDS["mi355x"])]
    assert len(kernels("gfx950", "gemm_kernel<.*ScaledUnit")) == planned.count("scaled")
    for card in toolchains.AMD_ARCHITECTURES:
        assert len(kernels(card, "gemm_kernel<.*Bf16Unit")) == 2 * planned.count("bf16")


@each_card
def test_no_spills(code_objects, kernels, card):
    notes = llvm("llvm-readelf", "--notes", *code_objects[card])
    for field in ("sgpr_spill_count", "vgpr_spill_count", "private_segment_fixed_size"):
        assert re.findall(rf"\.{field}: +(\d+)", notes) == ["0"] * len(kernels(card, "")), field


def test_scaled_mfmas_see_all_lanes_and_per_lane_scales(kernels):
    for name, code in kernels("gfx950", "gemm_kernel<.*ScaledUnit").items():
        assert not masked_scaled_mfmas(code), name
        scales = [each.operands[4:6] for each in code if each.name == SCALED_MFMA]
        assert all(re.match(r"v\d", scale) for pair in scales for scale in pair), name


@pytest.fixture
def compile_kernel(tmp_path):
    """From the statements of a gfx950 kernel to its instructions."""

    def compile(body):
        source, code_object = tmp_path / "probe.hip", tmp_path / "probe.hsaco"
        source.write_text(f"""
            #include "hip/common/wave.h"
            using namespace fp4::hip;
            __global__ void probe(const Words* in, Floats* out, int count) {{
              const Words codes = in[lane()];
              {body}
            }}
        """)
        flags = ["--offload-arch=gfx950", "--cuda-device-only", "--no-gpu-bundle-output"]
        subprocess.check_call([*build.hip_command(ROCM), *flags, "-c", source, "-o", code_object])
        (code,) = disassemble(code_object).values()
        return code

    return compile


def test_a_masked_mfma_would_be_noticed(compile_kernel):
    mfma = "mfma_scaled(codes, codes[0], codes, codes[1], {})"
    assert masked_scaled_mfmas(compile_kernel(f"if (lane() < count) out[lane()] = {mfma};"))


def selected_bytes(code, pattern):
    return [each.selected_byte for each in code if re.fullmatch(pattern, each.name)]


def test_conversions_read_only_the_end_bytes(kernels):
    """Compilers disagree on how the other two are selected."""
    codes = kernels("gfx950", "").values()
    assert {byte for code in codes for byte in selected_bytes(code, READS_CODES)} == {0, 3}


def test_a_read_of_a_middle_byte_would_be_noticed(compile_kernel):
    read = "__builtin_amdgcn_cvt_scalef32_pk_f32_fp4(codes[0], 1.0f, 1)"
    code = compile_kernel(f"out[lane()][0] = {read}[0];")
    assert selected_bytes(code, READS_CODES) in ([1], [2])


@pytest.mark.parametrize("byte", range(4))
def test_conversions_write_the_byte_that_they_name(compile_kernel, byte):
    code = compile_kernel(f"""
        const uint32_t once = insert_codes<{byte}>(codes[0], codes, count);
        out[lane()][0] = insert_codes<{byte}>(once, (const float*)(in + 64 + lane()), count);
    """)
    assert selected_bytes(code, WRITES_CODES) == [byte, byte]


def test_rocm_defines_what_the_library_imports():
    def symbols(which, library):
        listing = llvm("llvm-nm", "--dynamic", "--just-symbol-name", which, library)
        return {name.partition("@")[0] for name in listing.split()}

    imported = symbols("--undefined-only", LIBRARY)
    assert "hipLaunchKernel" in imported
    from_hip = {name for name in imported if re.search("hip|fp4|cuda[A-Z]", name)}
    assert from_hip <= symbols("--defined-only", ROCM.home / "lib" / "libamdhip64.so")
    # The device and the context are the caller's to choose.
    assert not {name for name in from_hip if re.match("hip(SetDevice|Ctx|DevicePrimaryCtx)", name)}
