"""gguf's private names: the methods that _checkpoints/gguf_header.py overrides."""

IN_PLACE = {
    "gguf:GGUFReader": ["_build_fields", "_build_tensor_info", "_get_field_parts", "_get_str"],
}
