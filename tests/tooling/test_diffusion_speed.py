"""The benchmark of a diffusion transformer, in miniature."""

import json

import torch
from tiny_diffusion import diffusers

from benchmarks import diffusion_speed


def test_the_shape_has_the_published_number_of_parameters():
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(**diffusion_speed.SHAPES["flux.1-schnell"])
    assert round(model.num_parameters() / 1e9, 1) == 11.9


def test_every_variant_runs(tmp_path):
    diffusion_speed.main(
        ["--tiny", "--precision", "exact", "fp8", "--json", str(tmp_path / "run.json")]
    )
    bf16, *packed = json.loads((tmp_path / "run.json").read_text())["results"]
    assert [(each["variant"], each["precision"]) for each in packed] == [
        (format, precision) for format in ("nvfp4", "mxfp4") for precision in ("exact", "fp8")
    ]
    assert all(each["weights_gb"] < bf16["weights_gb"] / 3 for each in packed)
