"""Vendors' kernels, played on the CPU. Each dequantises exactly the bytes that it is given.

Like the hardware they work on whole tiles, so a NaN in the scales' padding columns spreads.
"""

import __future__

import ast
import csv
import importlib.util
import types
from pathlib import Path

import torch
import torch.nn.functional as F

from torch_fp4._testing import reference

_AITER_KERNELS = "aiter_meta/hsa/gfx950/f4gemm/f4gemm_bf16_per1x32Fp4.csv"
SCALED_MM = torch._scaled_mm


def unshuffled(shuffle, data):
    """Undoes a shuffle of a matrix, by seeing where that puts each index."""
    origin = shuffle(torch.arange(data.numel()).view(data.shape)).flatten()
    return data.view(torch.uint8).flatten()[origin.argsort()].view(data.shape)


def values(codes, padded_scales, format):
    width = padded_scales.shape[1] * reference.BLOCK_SIZE[format] // 2
    codes = F.pad(codes.view(torch.uint8), (0, width - codes.shape[1]))
    return reference.dequantize(codes, padded_scales[: len(codes)], format)


def assert_dense(*tensors):
    assert all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in tensors)


def on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class TorchKernels:
    """`calls` gets the operands of each product, once torch's meta kernel has accepted them."""

    def __init__(self):
        self.calls = []

    def nvfp4(self, a, b, scale_a, scale_b, *, out_dtype, out):
        assert scale_a.dtype == torch.float8_e4m3fn
        self._multiply("nvfp4", a, b, scale_a, scale_b, out_dtype, out)

    def mxfp4(self, *arguments, out):
        schema = torch.ops.aten._scaled_mm_v2.out._schema
        given = dict(zip((each.name for each in schema.arguments), arguments, strict=False))
        for side in "ab":
            assert given[f"recipe_{side}"] == [F.ScalingType.BlockWise1x32.value]
            assert given[f"swizzle_{side}"] == [F.SwizzleType.SWIZZLE_32_4_4.value]
        assert (given["bias"], given["out_dtype"]) == (None, torch.bfloat16)
        (scale_a,), (scale_b,) = given["scale_a"], given["scale_b"]
        assert scale_a.dtype == torch.float8_e8m0fnu
        self._multiply("mxfp4", given["self"], given["mat2"], scale_a, scale_b, torch.bfloat16, out)

    def _multiply(self, format, a, b, scale_a, scale_b, dtype, out):
        # The first version's meta kernel judges both, since the second's expects half of the MXFP4
        # scales that its CUDA kernel does. So did the first's in older releases.
        if format == "nvfp4" or torch.__version__ >= "2.13":
            expected = SCALED_MM(*map(on_meta, (a, b, scale_a, scale_b)), out_dtype=dtype)
            assert (out.shape, out.dtype) == (expected.shape, expected.dtype)
        assert_dense(a, b.t(), scale_a, scale_b, out)
        self.calls.append((a, b, scale_a, scale_b))
        x, w = (
            values(
                codes,
                unshuffled(lambda each: reference.swizzle_scales(each, "blocked"), scale),
                format,
            )
            for codes, scale in ((a, scale_a), (b.t(), scale_b))
        )
        out.copy_((x @ w.T).float())


def find_aiter():
    """The folder of aiter's Python source: an installed one, or that which .ci/rocm unpacks."""
    spec = importlib.util.find_spec("aiter")
    installed = spec.submodule_search_locations or () if spec else ()
    unpacked = Path(__file__).resolve().parents[2] / "build" / "rocm" / "python" / "aiter"
    folders = [*map(Path, installed), unpacked]
    return next((each for each in folders if (each / "ops" / "gemm_op_a4w4.py").exists()), None)


def load_functions(path, namespace, *names):
    """Runs only these definitions of a file, undecorated: aiter's modules need ROCm to import."""
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if getattr(node, "name", None) in names]
    for function in tree.body:
        function.decorator_list = []
    lazy_annotations = __future__.annotations.compiler_flag
    exec(compile(tree, str(path), "exec", lazy_annotations), namespace)
    return [namespace[name] for name in names]


class Aiter:
    """aiter's own `gemm_a4w4` and shuffles, above a stand-in for its assembly kernel."""

    def __init__(self, folder):
        self.calls = []
        with open(folder.parent / _AITER_KERNELS) as table:
            self.tile_columns = {int(kernel["tile_n"]) for kernel in csv.DictReader(table)}
        names = {"torch": torch, "dtypes": types.SimpleNamespace(bf16=torch.bfloat16)}
        names |= {"get_gfx": lambda: "gfx950", "get_GEMM_config": lambda *shape: None}
        names["gemm_a4w4_asm"] = self._kernel
        (self.shuffle_weight,) = load_functions(folder / "ops/shuffle.py", names, "shuffle_weight")
        (self.shuffle_scales,) = load_functions(
            folder / "utility/fp4_utils.py", names, "e8m0_shuffle"
        )
        self.gemm, self.fake = load_functions(
            folder / "ops/gemm_op_a4w4.py", names, "gemm_a4w4", "gemm_a4w4_fake"
        )

    def module(self, returns_result):
        def newer(A, B, A_scale, B_scale, bias=None, dtype=torch.bfloat16, bpreshuffle=True):
            out = torch.empty((len(A) + 31) // 32 * 32, len(B), dtype=dtype)
            self._kernel(A, B, A_scale, B_scale, out, "", bias, 1.0, 0.0, bpreshuffle)
            return out[: len(A)]

        gemm, fake = (newer, newer) if returns_result else (self.gemm, self.fake)
        module = types.ModuleType("aiter.ops.gemm_op_a4w4")
        # Its decorator hides the signature in this way.
        module.gemm_a4w4 = lambda *arguments, **options: gemm(*arguments, **options)
        module.gemm_a4w4_fake = fake
        return module

    def _kernel(self, a, b, a_scale, b_scale, out, name, bias, alpha, beta, shuffled, **options):
        assert (a.dtype, b.dtype) == (torch.float4_e2m1fn_x2,) * 2
        assert (a_scale.dtype, b_scale.dtype) == (torch.float8_e8m0fnu,) * 2
        assert (out.dtype, bias, alpha, beta, shuffled) == (torch.bfloat16, None, 1, 0, True)
        assert_dense(a, b, a_scale, b_scale, out)
        if all(len(b) % columns for columns in self.tile_columns):
            raise RuntimeError("get_heuristic_kernel: cannot get heuristic kernel!")
        self.calls.append((a, b, a_scale, b_scale))

        # shuffle_weight moves bytes, so it is shown each index a byte at a time.
        def shuffle_indices(indices):
            return sum(
                self.shuffle_weight((indices >> shift).byte()).long() << shift
                for shift in (0, 8, 16, 24)
            )

        x = values(a, unshuffled(self.shuffle_scales, a_scale), "mxfp4")
        w = values(
            unshuffled(shuffle_indices, b), unshuffled(self.shuffle_scales, b_scale), "mxfp4"
        )
        out[: len(a)] = (x @ w.T).float()
