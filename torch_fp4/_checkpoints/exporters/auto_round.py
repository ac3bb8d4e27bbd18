"""Intel's AutoRound. Its FP4 tensors are those of compressed-tensors, under other settings."""

from collections.abc import Iterator

from torch_fp4._checkpoints.convention import Convention, Settings
from torch_fp4._checkpoints.exporters.compressed_tensors import CompressedTensors

_PACKINGS = ("auto_round", "auto_round:llm_compressor")
# How the weights were tuned, which leaves no trace but their values.
_TUNING = (
    *("amp", "batch_size", "dataset", "enable_minmax_tuning", "enable_norm_bias_tuning"),
    *("enable_quanted_input", "gradient_accumulate_steps", "iters", "low_gpu_mem_usage", "lr"),
    *("minmax_lr", "model_free", "nsamples", "scale_dtype", "seqlen"),
)


class AutoRound(Convention):
    methods = ("auto-round",)
    known_settings = (
        *("bits", "data_type", "group_size", "sym", "packing_format", "extra_config"),
        *("act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym"),
        *("autoround_version", "block_name_to_quantize", "to_quant_block_names", *_TUNING),
    )
    codes = CompressedTensors.codes
    weight_global_scale = CompressedTensors.weight_global_scale
    input_global_scale = CompressedTensors.input_global_scale
    global_scales_divide = True

    def _schemes(self) -> list[Settings]:
        overrides = (self.settings.get("extra_config") or {}).values()
        return [self.settings, *({**self.settings, **each} for each in overrides)]

    def _declares_fp4(self) -> bool:
        return any(each.get("bits") == 4 and _is_float(each) for each in self._schemes())

    def _unsupported(self) -> Iterator[str]:
        if (packing := self.settings.get("packing_format")) not in _PACKINGS:
            yield f"packing_format {packing!r}"
        for scheme in self._schemes():
            if scheme["bits"] < 16 and not (scheme["bits"] in (4, 8) and _is_float(scheme)):
                yield f"{scheme['bits']}-bit {scheme.get('data_type')} weights"


def _is_float(scheme: Settings) -> bool:
    return str(scheme.get("data_type")).startswith(("mx_fp", "nv_fp"))
