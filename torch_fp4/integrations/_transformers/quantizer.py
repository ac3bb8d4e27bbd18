"""Our entry in transformers' table of quantisers.

It swaps the layers of the empty model before any weight is assigned, and has the model's own
`save_pretrained`, which Trainer and `push_to_hub` call, write a checkpoint that can be loaded.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_fp4.integrations._transformers.export import export_settings, export_tensors

_METHOD = "torch_fp4"


@register_quantization_config(_METHOD)
class Request(QuantizationConfigMixin):
    """Carries the function that swaps the layers through `PreTrainedModel.from_pretrained`."""

    def __init__(self, swap_layers: Callable[[PreTrainedModel], None] | None = None) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.swap_layers = swap_layers

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    quantization_config: Request

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        if self.quantization_config.swap_layers:
            self.quantization_config.swap_layers(model)

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # transformers then saves the adapter alone
        # Only now is it known what the layers are; the config is written just after this call.
        model.config.quantization_config = export_settings(model)
        return export_tensors(model), {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def attach_quantizer(model: PreTrainedModel) -> None:
    """Leaves a model in the same state whether it was loaded or quantised here."""
    quantizer = Quantizer(Request())
    model.hf_quantizer = quantizer  # type: ignore[assignment]
    # This tells attention code not to take a weight's dtype for that of the activations.
    quantizer.postprocess_model(model)
    # Parts of a model may have copied the config, and a request keeps the checkpoint's files open.
    for config in (getattr(module, "config", None) for module in model.modules()):
        if isinstance(getattr(config, "quantization_config", None), Request):
            delattr(config, "quantization_config")
    # With this flag transformers refuses `.half()` and `.float()`, which our layers survive.
    vars(model).pop("is_quantized", None)
