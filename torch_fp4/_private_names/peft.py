"""PEFT's private names."""

from peft.tuners import _buffer_dict

BufferDict = _buffer_dict.BufferDict

IN_PLACE = {
    "peft.tuners.lora.dora": ["dequantize_module_weight"],
    "peft.tuners.lora.dora:DoraLinearLayer": ["forward"],
    "peft.tuners.lora.layer:LoraLayer": ["olora_init", "pissa_init"],
    "peft.tuners.lora.layer:ParamWrapper": [
        "_activate_lora",
        "_did_swap_in_out_features",
        "get_param",
    ],
    "peft.tuners.tuners_utils": ["set_additional_trainable_modules"],
    "peft.tuners.tuners_utils:BaseTuner": [
        *("_check_merge_allowed", "_check_new_adapter_config"),
        *("_check_target_module_compatiblity", "_check_target_module_exists", "inject_adapter"),
    ],
    "peft.tuners.tuners_utils:BaseTunerLayer": ["merge", "unmerge"],
}
