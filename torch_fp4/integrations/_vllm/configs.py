"""vLLM's quantisation configs, each extended to hand its FP4 layers to us and to keep the rest.

They take the built-in names, since vLLM picks a config by name and tests the name elsewhere. vLLM
pickles a config for its workers, so the classes are at module level.
"""

from collections import Counter
from typing import Any, ClassVar

from vllm import envs
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.quark import quark
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from torch_fp4._checkpoints.convention import Convention
from torch_fp4._checkpoints.exporters import convention_of
from torch_fp4._formats import MXFP4, NVFP4, Format
from torch_fp4._native.batch_invariance import batch_invariant
from torch_fp4.integrations._vllm import experts, fusion, linear, policy
from torch_fp4.integrations._vllm.parameters import Scheme

_SETTINGS_THAT_VLLM_ADDS = ("total_num_heads", "total_num_kv_heads", "_online_quantization_args")
_LINEAR, _EXPERTS = "linear layers", "expert layers"
_KINDS = {LinearBase: _LINEAR, RoutedExperts: _EXPERTS, ParallelLMHead: "output heads"}
_OTHER_FP4 = "their FP4 is neither NVFP4 nor MXFP4"

# A layer's format; or why we do not read its kind of FP4; or None if it is not FP4.
_Found = Format | str | None


class _Report:
    """Says once what was taken over, and once each why the rest was not."""

    def __init__(self) -> None:
        self.taken: Counter[str] = Counter()
        self.precision = "exact"
        self._reasons: set[tuple[str, str]] = set()

    def leave(self, kind: str, prefix: str, reason: str) -> None:
        if (kind, reason) not in self._reasons:
            self._reasons.add((kind, reason))
            self._say(f"torch_fp4 leaves FP4 {kind} such as {prefix} to vLLM: {reason}.")

    def summarize(self) -> None:
        if self.taken:
            counts = " and ".join(f"{count} {kind}" for kind, count in self.taken.items())
            if self.precision != "exact":
                counts += f" with precision {self.precision!r}"
            if (stages := get_pp_group()).world_size > 1:
                counts += f" in pipeline stage {stages.rank_in_group + 1} of {stages.world_size}"
            self._say(f"torch_fp4 serves {counts}. TORCH_FP4_VLLM=off leaves them to vLLM.")
            self.taken.clear()

    def _say(self, line: str) -> None:
        if get_tensor_model_parallel_rank() == 0:
            policy.logger.info("%s", line)


class _Takeover:
    """Comes before one of vLLM's configs among a class's bases."""

    _exporter: ClassVar[str]  # its quant_method
    # The layers that can be FP4, by their names in the log. A subclass comes before its base.
    _kinds: ClassVar[dict[type, str]] = _KINDS
    # None unless the config is of a checkpoint that declares FP4.
    _convention: Convention | None = None
    _report: _Report

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        try:
            self = super().from_config(config)  # type: ignore[misc]
        except ValueError:
            if cls._convention_in(config).is_fp4:
                policy.logger.warning(
                    "torch_fp4 leaves this FP4 checkpoint to vLLM: vLLM refuses its quantisation "
                    "settings before it builds any layer."
                )
            raise
        if self._declares_fp4(convention := cls._convention_in(config)):
            self._convention, self._report = convention, _Report()
        return self

    @classmethod
    def _convention_in(cls, config: dict[str, Any]) -> Convention:
        settings = {key: config[key] for key in config if key not in _SETTINGS_THAT_VLLM_ADDS}
        settings["quant_method"] = cls._exporter  # vLLM may have put its own name there
        return convention_of(settings, "the checkpoint")

    def _declares_fp4(self, convention: Convention) -> bool:
        return convention.is_fp4

    def get_name(self) -> Any:
        # A model that runs transformers' code fixes its compiler's passes before it has a layer of
        # vLLM's. This is all that it asks of us until then.
        if self._convention and (config := get_current_vllm_config_or_none()):
            fusion.installed_in(config)
        return super().get_name()  # type: ignore[misc]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        kind = next((name for base, name in self._kinds.items() if isinstance(layer, base)), None)
        if self._convention and kind:
            # A bad value is the user's to mend, and no reason to step aside.
            precision = policy.precision(get_current_vllm_config_or_none())
            try:
                if isinstance(found := self._format_of(layer, prefix), str):
                    self._report.leave(kind, prefix, found)
                elif found:
                    scheme = Scheme(self._convention, found)
                    if not (reason := self._why_not(layer, scheme)):
                        return self._take(layer, scheme, kind, precision)
                    self._report.leave(kind, prefix, reason)
            except Exception as error:
                self._report.leave(kind, prefix, policy.unforeseen(error))
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]

    def _format_of(self, layer: Any, prefix: str) -> _Found:
        """vLLM's own config matches the layer's name."""
        raise NotImplementedError

    def _why_not(self, layer: Any, scheme: Scheme) -> str | None:
        if isinstance(layer, VocabParallelEmbedding):
            return "it serves only linear layers and experts"
        if reason := policy.why_not_card(layer.params_dtype):
            return reason
        try:
            scheme.convention.check_supported()
        except ValueError as error:
            return str(error)
        if reason := _why_not_plain(scheme.convention):
            return reason
        if getattr(self, "online_quantization_config", None):
            return "vLLM was asked to quantise layers as it loads them"
        why_not = linear.why_not if isinstance(layer, LinearBase) else experts.why_not
        return why_not(layer, scheme, get_current_vllm_config())

    def _take(self, layer: Any, scheme: Scheme, kind: str, precision: str) -> Any:
        method: Any
        if kind == _LINEAR:
            method = linear.Fp4LinearMethod(scheme, precision, self._report.summarize)
        else:
            method = experts.Fp4ExpertsMethod(layer, scheme, precision, self._report.summarize)
        fusion.installed_in(get_current_vllm_config()).served_layers += 1
        if envs.VLLM_BATCH_INVARIANT:
            batch_invariant()
        self._report.taken[f"{scheme.format.name.upper()} {kind}"] += 1
        self._report.precision = precision
        return method


def _why_not_plain(convention: Convention) -> str | None:
    """What `from_pretrained` does beyond a product on the stored bytes, we do not do here."""
    if convention.is_high_nibble_first:
        return "the checkpoint's nibbles are swapped"
    if convention.settings.get("pre_quant_scale"):
        return "the checkpoint scales activations (pre_quant_scale)"
    groups = (convention.settings.get("transform_config") or {}).get("config_groups", {}).values()
    if any(not each["location"].startswith("weight") for one in groups for each in one["apply"]):
        return "the checkpoint rotates activations (transform_config)"
    return None


def _nvfp4_in_blocks_of(size: int) -> _Found:
    return NVFP4 if size == NVFP4.block_size else f"it does not read NVFP4 in blocks of {size}"


class ModelOptConfig(_Takeover, modelopt.ModelOptNvFp4Config):
    _exporter = "modelopt"
    # vLLM takes these for float even if the checkpoint does not exclude them.
    _VISION = ("vision_tower", "vision_model", "vit_large_projector")

    def _format_of(self, layer: Any, prefix: str) -> _Found:
        is_float = self.is_layer_excluded(prefix) or any(each in prefix for each in self._VISION)
        return None if is_float else _nvfp4_in_blocks_of(self.group_size)


class ModelOptMixedConfig(_Takeover, modelopt.ModelOptMixedPrecisionConfig):
    _exporter = "modelopt"
    _kinds = _KINDS | {VocabParallelEmbedding: "embeddings"}

    def _format_of(self, layer: Any, prefix: str) -> _Found:
        algorithm = None if self.is_layer_excluded(prefix) else self._resolve_quant_algo(prefix)
        if algorithm in ("NVFP4", "W4A16_NVFP4"):
            return _nvfp4_in_blocks_of(self.nvfp4_config.group_size)
        if algorithm in ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"):
            return MXFP4
        return f"it does not serve {algorithm}" if "FP4" in (algorithm or "") else None

    def _why_not(self, layer: Any, scheme: Scheme) -> str | None:
        if any(each.get("weight_scale_encoding") for each in self.quantized_layers.values()):
            return "the checkpoint's block scales are compressed (weight_scale_encoding)"
        return super()._why_not(layer, scheme)


class CompressedTensorsConfig(_Takeover, compressed_tensors.CompressedTensorsConfig):
    _exporter = "compressed-tensors"

    def _format_of(self, layer: Any, prefix: str) -> _Found:
        names = [prefix]
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            parts = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
            names = [f"{prefix}.0.{part}" for part in parts if part]
        formats = {self._format_of_matrix(layer, name) for name in names}
        return formats.pop() if len(formats) == 1 else "their projections differ in format"

    def _format_of_matrix(self, layer: Any, name: str) -> _Found:
        weights = (self.get_scheme_dict(layer, name) or {}).get("weights")
        if self._is_nvfp4_format(weights):
            return NVFP4
        if self._is_mxfp4(weights):
            return MXFP4
        return _OTHER_FP4 if weights and (weights.type, weights.num_bits) == ("float", 4) else None


class QuarkConfig(_Takeover, quark.QuarkConfig):
    _exporter = "quark"

    def _declares_fp4(self, convention: Convention) -> bool:
        by_layer = convention.settings.get("layer_quant_config") or {}
        schemes = [convention.settings.get("global_quant_config"), *by_layer.values()]
        return convention.is_fp4 or any(map(_is_quarks_nvfp4, schemes))

    def _format_of(self, layer: Any, prefix: str) -> _Found:
        if quark.should_ignore_layer(
            prefix,
            ignore=self.quant_config.get("exclude"),
            fused_mapping=self.packed_modules_mapping,
            check_children=isinstance(layer, RoutedExperts),
        ):
            return None
        if _is_quarks_nvfp4(scheme := self._find_matched_config(prefix, layer)):
            return "it reads only MXFP4 from Quark, and these are NVFP4"
        if not isinstance(weight := scheme.get("weight"), dict) or weight.get("dtype") != "fp4":
            return None
        blocks = (weight.get("qscheme"), weight.get("group_size"))
        return MXFP4 if blocks == ("per_group", MXFP4.block_size) else _OTHER_FP4


def _is_quarks_nvfp4(scheme: Any) -> bool:
    """Quark lists two stages for it: the weights to FP4, then their block scales to FP8."""
    match scheme:
        case {"weight": [{"dtype": "fp4"}, *_]}:
            return True
    return False


class GptOssConfig(_Takeover, mxfp4.GptOssMxfp4Config):
    _exporter = "mxfp4"

    def _format_of(self, layer: Any, prefix: str) -> _Found:
        return MXFP4 if isinstance(layer, RoutedExperts) else None


_CONFIGS = {
    "modelopt_fp4": ModelOptConfig,
    "modelopt_mixed": ModelOptMixedConfig,
    "compressed-tensors": CompressedTensorsConfig,
    "quark": QuarkConfig,
    "gpt_oss_mxfp4": GptOssConfig,
}


def register() -> None:
    for name, config in _CONFIGS.items():
        owner = quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG.get(name)
        if owner is None:
            quantization.register_quantization_config(name)(config)
        elif owner is not config:
            policy.logger.warning(
                "torch_fp4 leaves %s to %s, which came first.", name, owner.__module__
            )
