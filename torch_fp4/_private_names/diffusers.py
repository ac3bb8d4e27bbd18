"""diffusers' private names."""

from diffusers.loaders import single_file_model, single_file_utils
from diffusers.models import model_loading_utils
from diffusers.utils import hub_utils

determine_param_device = model_loading_utils._determine_param_device
extract_repo_id_and_weights_name = single_file_utils._extract_repo_id_and_weights_name
get_model_file = hub_utils._get_model_file
get_single_file_loadable_mapping_class = single_file_model._get_single_file_loadable_mapping_class

IN_PLACE = {
    "diffusers:ConfigMixin": ["_dict_from_json_file", "_internal_dict"],
    "diffusers:DiffusionPipeline": ["save_pretrained"],
    "diffusers:ModelMixin": ["_keep_in_fp32_modules", "dequantize", "save_pretrained"],
    "diffusers.hooks.group_offloading:ModuleGroup": ["offload_to_disk_path"],
    "diffusers.hooks.hooks:HookRegistry": ["_diffusers_hook"],
    "diffusers.loaders.lora_pipeline:FluxLoraLoaderMixin": [
        "_calculate_module_shape",
        "_maybe_expand_transformer_param_shape_or_error_",
    ],
    "diffusers.loaders.peft:PeftAdapterMixin": ["fuse_lora", "unfuse_lora"],
    "diffusers.loaders.single_file_model:FromOriginalModelMixin": ["from_single_file"],
    "diffusers.models.attention:AttentionModuleMixin": ["fuse_projections"],
    "diffusers.models.attention_processor:Attention": ["fuse_projections"],
    "diffusers.models.modeling_utils": ["_get_checkpoint_shard_files"],
    "diffusers.quantizers.auto:DiffusersAutoQuantizer": ["merge_quantization_configs"],
    "diffusers.quantizers.base:DiffusersQuantizer": [
        "_process_model_after_weight_loading",
        "_process_model_before_weight_loading",
    ],
}
