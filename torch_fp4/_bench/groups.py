"""What the benchmark measures: named groups of rows."""

import dataclasses
import math
import random
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import torch

from torch_fp4._testing.cases import X_KINDS, Case
from torch_fp4._testing.experts import ExpertsCase


@dataclasses.dataclass(frozen=True)
class Row:
    """One line of the table. A conversion works on the case's N by K weight."""

    case: Case
    job: Literal["product", "host", "plans", "quantize", "dequantize"] = "product"
    streams: int = 0
    batch_invariant: bool = False
    between: bool = False  # a small torch kernel runs before each call, as in a model
    layer: ExpertsCase | None = None  # a whole layer of experts; `case` is its first projection

    @property
    def variant(self) -> str:
        """All but the format and the shape. Rows that share it share a geometric mean."""
        if self.job == "plans":
            return "drawn products"
        case = self.case
        words = [f"{case.x} x", f"{case.w_scale_layout} scales"]
        if self.job in ("quantize", "dequantize"):
            words[0] = f"{self.job}, {case.x}"
        if case.quantize_x:
            words.append("quantize_x")
        if self.precision != "exact":
            words.append(f"precision={self.precision}")
        if self.streams:
            words.append(f"streams={self.streams}")
        if self.layer:
            words.append(f"{self.layer.routing} routing")
        elif case.gate:
            words.append("gated")
        if case.norm or case.residual:
            words.append("norm" if case.norm else "residual")
        if self.between:
            words.append("between torch's kernels")
        if self.batch_invariant:
            words.append("batch-invariant")
        return ", ".join(words)

    @property
    def shape(self) -> str:
        if self.layer:
            return self.layer.shape
        is_conversion = self.job in ("quantize", "dequantize")
        return f"{self.case.n}x{self.case.k}" if is_conversion else self.case.shape

    @property
    def precision(self) -> str:
        return (self.layer or self.case).precision

    def exact(self) -> "Row":
        """The same call without the permission to use FP8."""
        layer = self.layer and dataclasses.replace(self.layer, precision="exact")
        case = dataclasses.replace(self.case, precision="exact")
        return dataclasses.replace(self, case=case, layer=layer)

    def with_bfloat16_x(self) -> "Row":
        case = dataclasses.replace(self.case, x="bfloat16", quantize_x=False, x_scale_layout="row")
        return dataclasses.replace(self, case=case)


_FORMATS = ("nvfp4", "mxfp4")
# N and K of Llama 3 8B's attention output, fused gate and up, and down projections.
_LLAMA_8B = ((4096, 4096), (28672, 4096), (4096, 14336))
# M, N and K of the two GPU MODE problems, with L for the first.
_GEMV_CONTEST = ((1, 7168, 16384, 1), (1, 4096, 7168, 8), (1, 7168, 2048, 4))
_MM_CONTEST = (
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
)
_PACKED_GEMM = ((128, 7168, 16384), (128, 4096, 7168), (128, 7168, 2048))
_OTHER_LAYERS = (
    ("mxfp4", 1, 5760, 2880),  # gpt-oss: an expert's gate and up
    ("mxfp4", 8, 2880, 2880),  # its down
    ("mxfp4", 100, 5120, 2880),  # its fused q, k and v
    ("mxfp4", 1000, 2880, 4096),  # its attention output
    ("nvfp4", 2, 10240, 8192),  # Llama 3 70B: q, k and v
    ("nvfp4", 24, 8192, 28672),  # its down
    ("nvfp4", 4, 3584, 18944),  # Qwen2.5 7B: down
    ("nvfp4", 48, 4608, 3584),  # its q, k and v
    ("nvfp4", 12, 5120, 25600),  # Qwen3 32B: down
    ("mxfp4", 160, 5120, 8192),  # its attention output
    ("mxfp4", 32, 24576, 1536),  # DeepSeek-V3: q up
    ("nvfp4", 500, 7168, 2048),  # an expert's down
)
# gpt-oss-20b: N and K of an expert's two projections, and experts in use with their mean tokens.
_EXPERT_LAYERS = ((5760, 2880), (2880, 2880))
_EXPERT_LOADS = ((4, 1), (32, 8), (32, 256))
# The format, experts, hidden and intermediate sizes and top k of whole layers, and their options.
_MIXTURES: tuple[tuple[str, tuple[int, int, int, int], dict[str, Any]], ...] = (
    ("nvfp4", (128, 2048, 768, 8), {"global_scale": "row"}),  # Qwen3-30B-A3B
    ("mxfp4", (128, 2880, 2880, 4), {"activation": "gpt-oss", "bias": "row"}),  # gpt-oss-120b
    ("nvfp4", (256, 7168, 256, 8), {"global_scale": "row"}),  # DeepSeek-V3 over 8 ranks
)
_DRAWN_KINDS = {
    "bfloat16": 12,
    "float16": 2,
    "packed": 1,
    "quantize_x": 2,
    "grouped": 3,
    "fp8 precision": 3,
    "half pieces": 1,
}  # by weight
_MOST_MULTIPLY_ADDS = 5e11  # 1.5 ms in bfloat16 on an H100
_SWEEP_M = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)


def _rows(formats: Iterable[str], shapes: Iterable[tuple[int, ...]], **options: Any) -> list[Row]:
    """Each shape in each format. NVFP4 has its global scale, as in checkpoints."""
    rows = []
    for format in formats:
        defaults: dict[str, Any] = {"w_global_scale": "tensor"} if format == "nvfp4" else {}
        for m, n, k, *batch in shapes:
            slices = batch[0] if batch else None
            rows.append(Row(Case(format, m, n, k, slices, **defaults | options)))
    return rows


def _llama(*token_counts: int) -> list[tuple[int, ...]]:
    return [(m, n, k) for m in token_counts for n, k in _LLAMA_8B]


def _large_llama(*token_counts: int) -> list[tuple[int, ...]]:
    return [(m, n, k) for m in token_counts for n, k in _LLAMA_8B[1:]]


def _batches(*token_counts: int) -> list[Row]:
    down = [(m, *_LLAMA_8B[2]) for m in token_counts]
    return [*_rows(["nvfp4"], _llama(*token_counts)), *_rows(["mxfp4"], down)]


def _between(m: int) -> list[Row]:
    return [Row(row.case, between=True) for row in _rows(["nvfp4"], _llama(m))]


def _fused(m: int) -> list[Row]:
    attention_output, gate_and_up, down = _llama(m)
    return [
        *_rows(["nvfp4"], [(m, 6144, 4096)], norm="plain"),
        *_rows(["nvfp4"], [gate_and_up], norm="plain", gate="halves"),
        *_rows(["nvfp4"], [attention_output, down], residual="bfloat16"),
    ]


def _gemv() -> list[Row]:
    rows = []
    for layout in ("row", "blocked"):
        one_launch = _rows(
            ["nvfp4"],
            _GEMV_CONTEST,
            op="gemv",
            x="packed",
            w_scale_layout=layout,
            x_scale_layout=layout,
            w_global_scale=None,
            out_dtype=torch.float16,
        )
        rows += one_launch
        rows += [Row(row.case, streams=8) for row in one_launch if row.case.slices != 1]
    return rows


def _moe(routings: Iterable[tuple[int, ...]]) -> list[Row]:
    return [
        Row(Case("mxfp4", sum(sizes), n, k, group_sizes=sizes))
        for sizes in routings
        for n, k in _EXPERT_LAYERS
    ]


def _skewed(experts: int, mean_tokens: int) -> tuple[int, ...]:
    """The n-th most popular expert is chosen with a probability in proportion to 1 / n."""
    draw = random.Random(0)
    weights = [1 / rank for rank in draw.sample(range(1, experts + 1), experts)]
    choices = draw.choices(range(experts), weights, k=experts * mean_tokens)
    return tuple(choices.count(expert) for expert in range(experts))


def _experts(token_counts: Iterable[int], **common: Any) -> list[Row]:
    layers = [
        ExpertsCase(format, tokens, *sizes, **options | common)
        for format, sizes, options in _MIXTURES
        for tokens in token_counts
    ]
    return [Row(layer.projections[0], layer=layer) for layer in layers]


def _log_uniform(draw: random.Random, least: float, most: float, multiple: int = 1) -> int:
    return multiple * round(least * math.pow(most / least, draw.random()) / multiple)


def _drawn_dense(seed: int) -> Row:
    """A product with bfloat16 x, whose N and K need not suit any tile."""
    draw = random.Random(seed)
    size, format = partial(_log_uniform, draw), draw.choice(_FORMATS)
    n_multiple = 1 if draw.random() < 1 / 3 else 64
    has_odd_block = format == "nvfp4" and draw.random() < 1 / 4
    while True:
        m, n, k = size(1, 8192), size(64, 32768, n_multiple), size(128, 32768, 32)
        k += 16 * has_odd_block
        if m * n * k <= _MOST_MULTIPLY_ADDS:
            return _rows([format], [(m, n, k)])[0]


def _drawn(seed: int) -> Row:
    """A product of any common kind, on weights of 4 to about 500 million elements."""
    draw = random.Random(seed)
    size = partial(_log_uniform, draw)
    format, k = draw.choice(_FORMATS), size(512, 32768, 64)
    kind = draw.choices(list(_DRAWN_KINDS), list(_DRAWN_KINDS.values()))[0]
    if kind == "grouped":
        groups = size(8, 64)
        n, tokens = size(max(2**22 / k / groups, 256), 2e8 / k / groups + 256, 64), size(1, 256)
        choices = draw.choices(range(groups), k=size(4, groups * tokens + 4))
        sizes = tuple(choices.count(group) for group in range(groups))
        return Row(Case(format, sum(sizes), n, k, group_sizes=sizes), "plans")
    m = size(48 if kind == "fp8 precision" else 1, 2048)
    n = size(max(2**22 / k, 512), min(2e8 / k, 65536), 64)
    if kind == "half pieces":
        format, k = "nvfp4", k + 16
    options: dict[str, dict[str, Any]] = {
        "quantize_x": {"quantize_x": True},
        "fp8 precision": {"precision": "fp8"},
    }
    given = {"x": kind} if kind in X_KINDS else options.get(kind, {})
    return Row(_rows([format], [(m, n, k)], **given)[0].case, "plans")


def _convert() -> list[Row]:
    rows = []
    for layout, formats in ("row", _FORMATS), ("blocked", _FORMATS), ("aiter", ["mxfp4"]):
        cases = [row.case for row in _rows(formats, [(1, 8192, 8192)], w_scale_layout=layout)]
        rows += [Row(case, "quantize") for case in cases]
        rows += [Row(case, "dequantize") for case in cases]
    return rows


GROUPS: dict[str, list[Row]] = {
    "m1_between": _between(1),
    "m16_between": _between(16),
    "m64_between": _between(64),
    "gemv": _gemv(),
    "m1": _rows(_FORMATS, _llama(1)),
    "m4": _rows(_FORMATS, _llama(4)),
    "m16": _rows(_FORMATS, _llama(16)),
    "middle": _rows(_FORMATS, _llama(64, 256)),
    "middle_fp8": _rows(_FORMATS, _large_llama(256), precision="fp8"),
    "batches": _batches(4, 8, 16, 32, 64, 128, 256),
    "mxfp4_mm": _rows(["mxfp4"], _MM_CONTEST, quantize_x=True, w_scale_layout="aiter"),
    "m2048": _rows(_FORMATS, _llama(2048)),
    "prefill": _rows(_FORMATS, _llama(4096)),
    "prefill_fp8": _rows(_FORMATS, _llama(4096), precision="fp8"),
    "prefill_w4a4": [
        *_rows(["mxfp4"], _llama(4096), quantize_x=True),
        *_rows(["mxfp4"], _llama(4096), quantize_x=True, w_scale_layout="aiter"),
    ],
    "narrow_x": [
        *_rows(_FORMATS, _large_llama(256, 4096), x="fp8"),
        *_rows(_FORMATS, _large_llama(256, 4096), quantize_x=True),
    ],
    "float16": _rows(["nvfp4"], _llama(1, 4, 16, 64, 256, 4096), x="float16"),
    "packed": _rows(["nvfp4"], _PACKED_GEMM, x="packed"),
    "layers": [row for format, m, n, k in _OTHER_LAYERS for row in _rows([format], [(m, n, k)])],
    "moe": _moe((tokens,) * experts for experts, tokens in _EXPERT_LOADS),
    "moe_skewed": _moe(_skewed(*load) for load in _EXPERT_LOADS[1:]),
    "experts": _experts([1, 16, 128, 4096]),
    "experts_skewed": _experts([16, 128, 4096], routing="skewed"),
    "experts_fp8": _experts([4096], precision="fp8"),
    "swiglu": _rows(["nvfp4"], [(m, 28672, 4096) for m in (1, 16, 256)], gate="halves"),
    "fused": [*_fused(1), *_fused(16)],
    "invariant": [
        Row(row.case, batch_invariant=True) for row in _rows(["nvfp4"], _llama(1, 16, 256, 4096))
    ],
    "sweep": _rows(["nvfp4"], [(m, 14336, 4096) for m in _SWEEP_M]),
    "shapes": [*_rows(["nvfp4"], [(1024, 4096, 4112)]), *map(_drawn_dense, range(299))],
    "plans": [_drawn(seed) for seed in range(400)],
    "convert": _convert(),
    "host": [
        dataclasses.replace(row, job="host")
        for row in _rows(["nvfp4"], [(m, 4096, 4096) for m in (1, 16, 256)])
        + _experts([1, 16, 4096])[:3]
    ],
    "cpu": _rows(_FORMATS, [(1, 4096, 14336), (16, 4096, 4096), (256, 4096, 4096)]),
}
# Real layers come first, so that a run which is cut short has them.
_PLANNED_GROUPS = "m4 m16 batches middle middle_fp8 m2048 prefill prefill_fp8 narrow_x float16"
_PLANNED_GROUPS += " layers packed mxfp4_mm moe sweep"
GROUPS["plans"][:0] = dict.fromkeys(
    Row(row.case, "plans") for name in _PLANNED_GROUPS.split() for row in GROUPS[name]
)
DEFAULT_GROUPS = {"cpu": ["cpu"], "cuda": ["m1_between", "m16_between", "gemv", "m1", "m16"]}
