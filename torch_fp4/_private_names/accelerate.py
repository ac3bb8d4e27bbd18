"""accelerate's private names."""

IN_PLACE = {"accelerate.hooks:add_hook_to_module": ["_hf_hook"]}
