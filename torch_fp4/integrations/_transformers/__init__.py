"""Everything that needs transformers. Nothing imports this package until it is used."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "loading and saving models needs transformers: pip install 'torch_fp4[models]'",
        name="transformers",
    )
