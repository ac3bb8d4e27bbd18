"""`prepare_for_generation`. docs/generation.md describes it.

transformers' `generate` still reads the arguments, builds the logits processors and stopping
criteria, and runs the prompt, though with our norms. Its loop over the new tokens is replaced, by
`custom_generate`.
"""

import copy
import inspect
import logging
from functools import partial
from typing import Any

from transformers import GenerationConfig, GenerationMixin, StopStringCriteria

from torch_fp4._models.fusion import fuse_projections
from torch_fp4.integrations._transformers.generation import coverage, loop

_logger = logging.getLogger("torch_fp4")


def prepare(model: Any) -> None:
    # torch.compile's and PEFT's wrappers both call the `generate` of the model within.
    model = getattr(model, "_orig_mod", model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(model, GenerationMixin):
        raise TypeError(
            f"model must be a transformers model that generates text, got {type(model).__name__}"
        )
    fuse_projections(model)  # type: ignore[type-var]
    own = vars(model).get("generate")
    if own is None:
        # Unlike a closure or a bound method, a partial follows the model into a copy or a pickle.
        vars(model)["generate"] = partial(_generate, model, set())
    elif getattr(own, "func", None) is not _generate:
        _say_why("the model has a custom `generate`", set())


def _generate(model: Any, reasons_given: set[str], /, *args: Any, **kwargs: Any) -> Any:
    usual = type(model).generate
    if not (reason := coverage.why_not_model(model)):
        arguments = _by_name(usual.__get__(model), args, kwargs)
        options = {name: value for name, value in arguments.items() if name != "generation_config"}
        config, _ = model._prepare_generation_config(arguments.get("generation_config"), **options)
        reason = coverage.why_not_call(config, arguments)
    if reason:
        _say_why(reason, reasons_given)
        return usual(model, *args, **kwargs)

    # transformers gives a custom loop no streamer, and forgets the tokenizer.
    if config.stop_strings is not None and arguments.get("tokenizer") is not None:
        _make_stop_strings_a_criterion(model, config, arguments)
    decode = partial(loop.decode, streamer=arguments.get("streamer"))
    return usual(model, **arguments | {"custom_generate": decode})


def _by_name(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = inspect.signature(method).bind(*args, **kwargs).arguments
    others = named.pop("kwargs", {})
    return {**named, **others}


def _make_stop_strings_a_criterion(
    model: Any, config: GenerationConfig, arguments: dict[str, Any]
) -> None:
    criterion = StopStringCriteria(arguments["tokenizer"], config.stop_strings)
    arguments["stopping_criteria"] = [criterion, *(arguments.get("stopping_criteria") or [])]
    arguments.pop("stop_strings", None)
    if given := arguments.get("generation_config"):
        arguments["generation_config"] = copy.copy(given)
        arguments["generation_config"].stop_strings = None
    if model.generation_config.stop_strings is not None:
        arguments["stop_strings"] = None


def _say_why(reason: str, reasons_given: set[str]) -> None:
    if reason not in reasons_given:
        reasons_given.add(reason)
        _logger.warning("torch_fp4 leaves decoding to the usual generate, because %s", reason)
