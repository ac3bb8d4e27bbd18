"""AMD's Quark. Its FP4 is MXFP4, so there are no global scales."""

from collections.abc import Iterator
from typing import Any

from torch_fp4._checkpoints.convention import Convention
from torch_fp4._checkpoints.exporters.plain_fp8 import unsupported_blocks


class Quark(Convention):
    methods = ("quark",)
    known_settings = (
        "global_quant_config",
        "layer_quant_config",
        "layer_type_quant_config",
        "algo_config",
        "exclude",
        "export",
        "quant_mode",
        "softmax_quant_spec",
        "version",
    )
    codes = "weight"

    def _weights(self) -> list[Any]:
        schemes = [
            self.settings.get("global_quant_config") or {},
            *(self.settings.get("layer_quant_config") or {}).values(),
            *(self.settings.get("layer_type_quant_config") or {}).values(),
        ]
        return [weight for scheme in schemes if (weight := scheme.get("weight"))]

    def _declares_fp4(self) -> bool:
        is_packed = (self.settings.get("export") or {}).get("weight_format") != "fake_quantized"
        return is_packed and any(weight.get("dtype") == "fp4" for weight in self._weights())

    def _unsupported(self) -> Iterator[str]:
        for weight in self._weights():
            if isinstance(weight, list):
                yield "weights quantised in several stages"
            elif weight.get("dtype") == "fp8_e4m3":
                yield from unsupported_blocks(weight, "block_size")
                if weight.get("qscheme") == "per_channel" and weight.get("ch_axis") not in (0, -2):
                    yield f"FP8 scales along ch_axis {weight.get('ch_axis')}"
            elif (weight.get("dtype"), weight.get("scale_format")) != ("fp4", "e8m0"):
                yield f"{weight.get('dtype')} weights with {weight.get('scale_format')} scales"
        for algorithm in self.settings.get("algo_config") or ():
            online = any(algorithm.get(key) for key in ("online_r1_rotation", "r3", "r4"))
            if online or algorithm.get("name") == "quarot":
                yield "a rotation of activations at run time (algo_config)"
