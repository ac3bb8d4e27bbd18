"""What importing torch_fp4 registers and exports, and what it says when it cannot load."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

import torch_fp4
from torch_fp4 import _native

fp4 = torch.ops.fp4
ROOT = Path(__file__).resolve().parents[2]
OPS = (
    *(fp4.gemm.default, fp4.gemm.out, fp4.gemv.default, fp4.gemv.out),
    *(fp4.quantize.default, fp4.dequantize.default),
    *(fp4.grouped_gemm.default, fp4.swiglu.default, fp4.grouped_swiglu.default),
    *(fp4.norm_gemm.default, fp4.norm_swiglu.default, fp4.gemm_add.default),
    fp4.experts.default,
)


def test_schemas():
    """Programs are written against these: a change may only add to them."""
    assert_expected_inline(
        "\n".join(str(op._schema) for op in OPS),
        """\
fp4::gemm(Tensor x, Tensor w, Tensor w_scale, Tensor? x_scale=None, Tensor? w_global_scale=None, Tensor? x_global_scale=None, Tensor? bias=None, *, str? format=None, bool quantize_x=False, str w_layout="row", str w_scale_layout="row", str x_scale_layout="row", ScalarType? out_dtype=None, int streams=0, str precision="exact") -> Tensor
fp4::gemm.out(Tensor x, Tensor w, Tensor w_scale, Tensor? x_scale=None, Tensor? w_global_scale=None, Tensor? x_global_scale=None, Tensor? bias=None, *, str? format=None, bool quantize_x=False, str w_layout="row", str w_scale_layout="row", str x_scale_layout="row", Tensor(a!) out, int streams=0, str precision="exact") -> ()
fp4::gemv(Tensor x, Tensor w, Tensor w_scale, Tensor? x_scale=None, Tensor? w_global_scale=None, Tensor? x_global_scale=None, Tensor? bias=None, *, str? format=None, bool quantize_x=False, str w_layout="row", str w_scale_layout="row", str x_scale_layout="row", ScalarType? out_dtype=None, int streams=0, str precision="exact") -> Tensor
fp4::gemv.out(Tensor x, Tensor w, Tensor w_scale, Tensor? x_scale=None, Tensor? w_global_scale=None, Tensor? x_global_scale=None, Tensor? bias=None, *, str? format=None, bool quantize_x=False, str w_layout="row", str w_scale_layout="row", str x_scale_layout="row", Tensor(a!) out, int streams=0, str precision="exact") -> ()
fp4::quantize(Tensor x, str format, Tensor? global_scale=None, *, str? rule=None, str scale_layout="row") -> (Tensor codes, Tensor scale)
fp4::dequantize(Tensor codes, Tensor scale, Tensor? global_scale=None, *, str? format=None, str scale_layout="row", ScalarType? dtype=None) -> Tensor
fp4::grouped_gemm(Tensor x, Tensor w, Tensor w_scale, Tensor offsets, Tensor? w_global_scale=None, Tensor? bias=None, *, str? format=None, ScalarType? out_dtype=None, str precision="exact") -> Tensor
fp4::swiglu(Tensor x, Tensor w, Tensor w_scale, Tensor? w_global_scale=None, Tensor? bias=None, *, str? format=None, bool interleaved=False, float alpha=1., float? limit=None, float up_shift=0., ScalarType? out_dtype=None, str precision="exact") -> Tensor
fp4::grouped_swiglu(Tensor x, Tensor w, Tensor w_scale, Tensor offsets, Tensor? w_global_scale=None, Tensor? bias=None, *, str? format=None, bool interleaved=False, float alpha=1., float? limit=None, float up_shift=0., ScalarType? out_dtype=None, str precision="exact") -> Tensor
fp4::norm_gemm(Tensor x, Tensor w, Tensor w_scale, Tensor norm_weight, Tensor? w_global_scale=None, Tensor? bias=None, *, str? format=None, float eps=9.9999999999999995e-07, float norm_shift=0., ScalarType? out_dtype=None, str precision="exact") -> Tensor
fp4::norm_swiglu(Tensor x, Tensor w, Tensor w_scale, Tensor norm_weight, Tensor? w_global_scale=None, Tensor? bias=None, *, str? format=None, float eps=9.9999999999999995e-07, float norm_shift=0., bool interleaved=False, float alpha=1., float? limit=None, float up_shift=0., ScalarType? out_dtype=None, str precision="exact") -> Tensor
fp4::gemm_add(Tensor x, Tensor w, Tensor w_scale, Tensor residual, Tensor? w_global_scale=None, Tensor? bias=None, *, str? format=None, ScalarType? out_dtype=None, str precision="exact") -> Tensor
fp4::experts(Tensor x, Tensor top_k_index, Tensor top_k_weights, Tensor gate_up, Tensor gate_up_scale, Tensor down, Tensor down_scale, Tensor? gate_up_global_scale=None, Tensor? down_global_scale=None, Tensor? gate_up_bias=None, Tensor? down_bias=None, *, str? format=None, str activation="swiglu", bool interleaved=False, float alpha=1., float? limit=None, float up_shift=0., ScalarType? out_dtype=None, str precision="exact") -> Tensor""",
    )


@pytest.mark.parametrize("op", OPS, ids=str)
def test_tags_and_kernels(op):
    assert {torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag} <= set(op.tags)
    for key in ("CPU", "CUDA", "Meta"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def test_public_names_exist():
    assert {"Quantized", "contest", "layouts", "quantize"} <= set(torch_fp4.__all__)
    assert all(hasattr(torch_fp4, name) for name in torch_fp4.__all__)


def test_import_leaves_cuda_and_the_compilers_alone(fresh_python, device):
    program = """
        import ctypes, sys, torch

        events = []
        sys.addaudithook(lambda event, _: events.append(event))
        import torch_fp4

        assert not {"subprocess.Popen", "os.system"} & set(events)
        assert not {"torch._inductor", "torch.utils.cpp_extension"} & set(sys.modules)
        assert not torch.cuda.is_initialized()
        if DEVICE == "cuda":
            # The library has a CUDA runtime of its own, so ask the driver too.
            count, not_initialized = ctypes.c_int(), 3
            status = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count))
            assert status == not_initialized, status
        print(torch_fp4.__version__)
    """
    assert fresh_python(program.replace("DEVICE", repr(device))) == torch_fp4.__version__


def test_missing_library(fresh_python, tmp_path):
    path = tmp_path / "absent.so"
    program = """
        try:
            import torch_fp4
        except ImportError as error:
            print(error)
    """
    message = fresh_python(program, TORCH_FP4_LIBRARY=str(path))
    assert f"{path} does not exist" in message
    assert "pip install ." in message


def test_library_that_does_not_load(tmp_path):
    path = tmp_path / "damaged.so"
    path.write_bytes(bytes(4096))
    with pytest.raises(ImportError, match=r"does not load.*invalid ELF header.*pip install \."):
        _native._load(path)


def test_old_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ImportError, match=r"needs torch 2\.11 or later, found 2\.9\.1"):
        _native._load(Path(_native.library._name))


@pytest.mark.cuda
def test_cuda_tensor_on_a_cpu_only_build(fresh_python, tmp_path):
    library = tmp_path / "cpu.so"
    build = subprocess.run(
        [sys.executable, ROOT / "tools" / "build.py", "--output", library, "--build-dir", tmp_path],
        env=os.environ | {"TORCH_FP4_CUDA": "0"},
        capture_output=True,
        text=True,
    )
    if "was not found" in build.stderr:
        pytest.skip(build.stderr.strip())
    assert build.returncode == 0, build.stdout + build.stderr
    program = """
        import torch, torch_fp4

        try:
            torch_fp4.quantize(torch.ones(32, device="cuda"), "mxfp4")
        except RuntimeError as error:
            print(error)
    """
    message = fresh_python(program, TORCH_FP4_LIBRARY=str(library))
    assert "built without CUDA" in message
    assert "TORCH_FP4_CUDA=1 pip install ." in message


def test_declarations_agree_with_torchs_header():
    """C++ refuses two declarations of one C function that differ."""
    compiler = shutil.which("c++") or pytest.skip("there is no C++ compiler")
    includes = [f"-I{Path(torch.__file__).parent / 'include'}", f"-I{ROOT / 'torch_fp4' / 'csrc'}"]
    process = subprocess.run(
        [compiler, "-std=c++20", "-fsyntax-only", *includes, "-x", "c++", "-"],
        input='#include <torch/csrc/stable/c/shim.h>\n#include "binding/shim.h"\n',
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
