"""Measure how far a quantised model's predictions are from the float model's."""

import argparse
from typing import Any

from torch import Tensor
from tqdm import tqdm

from torch_fp4._cli import arguments as shared
from torch_fp4._cli import models
from torch_fp4._models import comparison
from torch_fp4._models.calibration import batches, sampling
from torch_fp4._models.quantization import as_engines_group
from torch_fp4._models.selection import is_linear
from torch_fp4.nn import Experts, Linear
from torch_fp4.nn._float_experts import FloatExperts
from torch_fp4.nn._linear import float_weight

_LEAST_TOKENS = 16
_SAME_IN_BOTH = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
)
_MOST_TOKENS = 2**24
_tokens = shared.number(
    int, f"a positive whole number up to {_MOST_TOKENS}", lambda count: 0 < count <= _MOST_TOKENS
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="FLOAT", help="a model's folder, or its name on the hub")
    parser.add_argument("quantised", metavar="QUANTISED", help="the same model in FP4")
    parser.add_argument(
        "--text", metavar="FILE", help="plain text or JSON Lines; default: sampled from FLOAT"
    )
    parser.add_argument("--tokens", type=_tokens, default=4096, metavar="N")
    parser.add_argument("--seed", type=shared.whole, default=0, metavar="N")
    parser.add_argument(
        "--layers",
        type=shared.count,
        nargs="?",
        const=10,
        metavar="N",
        help="list the N FP4 layers that cost most, as options for quantize",
    )
    parser.add_argument("--quantize-x", action="store_true", help="run QUANTISED as W4A4")
    models.add_precision_option(parser)
    parser.add_argument("--device", type=shared.device, help="default: a GPU if there is one")
    models.add_source_options(parser)


@models.refusals_as_usage_errors()
def run(arguments: argparse.Namespace) -> int:
    from torch_fp4.integrations._transformers import architecture, config, corpus, loading, text

    # isort: split
    from torch_fp4._checkpoints.checkpoint import read_convention
    from torch_fp4._checkpoints.folder import Folder

    source = Folder.open(arguments.model, revision=arguments.revision)
    folder, is_trusted = Folder.open(arguments.quantised), arguments.trust_remote_code
    for name, each, should_be_fp4 in (("FLOAT", source, False), ("QUANTISED", folder, True)):
        if bool((convention := read_convention(each)) and convention.is_fp4) != should_be_fp4:
            wanted, found = ("be", "is not") if should_be_fp4 else ("not be", "is")
            raise ValueError(f"{name} must {wanted} an FP4 checkpoint, but {each.name} {found}")
    sequences: list[Tensor] = []
    if arguments.text is not None:
        length = sampling.sequence_length(architecture.read_architecture(source, is_trusted)[1])
        sequences = corpus.Corpus.read(arguments.text).sequences(
            text.load_tokenizer(source, is_trusted), length, _LEAST_TOKENS, arguments.tokens
        )

    device = arguments.device or next(iter(shared.usable_gpus()), "cpu")
    original = models.load_float_model(source, is_trusted, device)
    request = config.Request(quantize_x=arguments.quantize_x, precision=arguments.precision)
    quantized = loading.load_model(
        folder, request, dtype=original.dtype, device=device, trust_remote_code=is_trusted
    )
    _check_pair(original, quantized, bool(arguments.layers))
    if arguments.text is None:
        sequences = list(sampling.held_out_text(original, arguments.tokens, arguments.seed, True))
    else:
        name = f"{arguments.text}, once tokenised,"
        sequences = [batches.token_ids(original, each, name) for each in sequences if len(each) > 1]

    result = comparison.compare(original, quantized, tqdm(sequences, "Comparing", unit="text"))
    before, after = result.perplexities
    print(f"{result.tokens} predictions, on {arguments.text or 'text sampled from ' + source.name}")
    print(f"KL divergence    {result.kl:.4f} nats")
    print(f"top-1 agreement  {result.top_1:.1%}")
    print(f"perplexity       {before:.3f} in float, {after:.3f} quantised")
    if arguments.layers:
        texts = tqdm(sequences, "Ranking layers", unit="text")
        _print_costliest(original, quantized, texts, arguments.layers, arguments.seed)
    return 0


def _check_pair(original: Any, quantized: Any, ranks_layers: bool) -> None:
    if not sampling.is_language_model(original):
        raise ValueError(f"FLOAT must be a causal language model, got a {type(original).__name__}")
    ours, theirs = (each.config.get_text_config() for each in (original, quantized))
    for key in _SAME_IN_BOTH:
        if (expected := getattr(ours, key, None)) != (found := getattr(theirs, key, None)):
            raise ValueError(
                f"QUANTISED must be made from FLOAT, whose {key} is {expected}, but has {found}"
            )
    floats = dict(original.named_modules())
    for name, packed in _packed_by_name(quantized).items():
        if ranks_layers and name not in floats:  # as when only the language model was saved
            raise ValueError(f"--layers needs the same layers in both, but FLOAT has no {name}")
        if name in floats and (expected := _sizes(floats[name])) != (found := _sizes(packed)):
            raise ValueError(
                f"QUANTISED must be made from FLOAT, whose {name} has the sizes {expected}, "
                f"but has {found}"
            )


def _packed_by_name(model: Any) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(each, Linear | Experts)}


def _sizes(module: Any) -> list[int]:
    if isinstance(module, Linear):
        return [module.out_features, module.in_features]
    if isinstance(module, Experts):
        return [module.num_experts, module.hidden_size, module.intermediate_size]
    return list(float_weight(module).shape if is_linear(module) else FloatExperts.of(module).sizes)


def _print_costliest(original: Any, quantized: Any, texts: Any, count: int, seed: int) -> None:
    """Siblings that vLLM fuses count as one, since it cannot have only some of them in float."""
    packed = _packed_by_name(quantized)
    costs = comparison.costs(original, packed, texts, seed)
    total = sum(costs.values()) or 1.0
    groups = as_engines_group(original, packed)
    ranked = sorted(((sum(costs[name] for name in each), each) for each in groups), reverse=True)
    print(f"\n{'share of KL':>11}  {'in float':>10}  to leave it in float")
    for cost, names in ranked[:count]:
        growth = sum(
            models.weight_bytes(original.get_submodule(name)) - models.weight_bytes(packed[name])
            for name in names
        )
        options = " ".join(f"--skip {name}" for name in names)
        print(f"{cost / total:>11.1%}  {'+' + models.describe_size(growth):>10}  {options}")
