"""transformers' private names, and what we take from the modules that its manual leaves out."""

from transformers import conversion_mapping, core_model_loading, initialization
from transformers.integrations import accelerate

Concatenate = core_model_loading.Concatenate
WeightConverter = core_model_loading.WeightConverter
WeightRenaming = core_model_loading.WeightRenaming
dot_natural_key = core_model_loading.dot_natural_key
rename_source_key = core_model_loading.rename_source_key
revert_weight_conversion = core_model_loading.revert_weight_conversion

get_device = accelerate.get_device
get_model_conversion_mapping = conversion_mapping.get_model_conversion_mapping
meta_device_safe_creation_ops = initialization.meta_device_safe_creation_ops

IN_PLACE = {
    "transformers:GenerationMixin": ["_pad_token_tensor", "_prefill", "_prepare_generation_config"],
    "transformers:PreTrainedConfig": ["_attn_implementation", "_is_quantized", "get_config_dict"],
    "transformers:PreTrainedModel": [
        *("_finalize_model_loading", "_hf_peft_config_loaded", "_is_hf_initialized"),
        *("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),
        *("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"),
        *("add_model_tags", "dequantize", "load_adapter"),
        *("resize_token_embeddings", "save_pretrained"),
    ],
    "transformers.core_model_loading:revert_weight_conversion": ["_weight_conversions"],
    "transformers.integrations.moe": ["_apply_gate"],
    "transformers.modeling_utils": ["get_hf_quantizer"],
    "transformers.quantizers.base:HfQuantizer": ["_process_model_before_weight_loading"],
    "transformers.utils.hub:cached_files": [
        "_raise_exceptions_for_connection_errors",
        "_raise_exceptions_for_missing_entries",
    ],
}
