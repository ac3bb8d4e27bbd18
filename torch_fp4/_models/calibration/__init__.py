"""Calibrated quantisation: codes and scales that suit the inputs which each layer really gets.

Every module is first packed by the data-free rule, beside the float one. `passes` takes the
modules through the data, `statistics` turns their inputs into a least-squares problem, and
`rounding` solves it. Only then does the model change.
"""

import contextlib
import logging
from typing import Any

import torch
from torch.nn import Module
from tqdm import tqdm

from torch_fp4._models.calibration import sampling
from torch_fp4._models.calibration.batches import read_batches
from torch_fp4._models.calibration.borrowing import evaluating, substitute
from torch_fp4._models.calibration.fitting import Target
from torch_fp4._models.calibration.passes import Calibrator
from torch_fp4._models.calibration.replay import Stack
from torch_fp4._models.quantization import (
    Placement,
    Recipe,
    checked_selection,
    conclude,
    report_uncalibrated,
    usable_device,
)

_logger = logging.getLogger("torch_fp4")


def calibrate_in_place(
    model: Module,
    recipe: Recipe,
    placement: Placement,
    calibration: Any,
    device: torch.device | str | int | None,
    seed: int,
    progress: bool,
) -> None:
    is_sampled = isinstance(calibration, str) and calibration == "auto"
    _check_request(model, recipe, is_sampled, device, seed)
    device = None if device is None else usable_device(device)
    batches = [] if is_sampled else read_batches(model, calibration)
    selection = checked_selection(model, recipe, placement)
    if not selection.chosen:
        conclude(model, recipe, selection)
        return
    if is_sampled:
        count = sampling.tokens_wanted(map(model.get_submodule, selection.chosen))
        text = sampling.calibration_text(model, count, seed, device, progress)
        batches = read_batches(model, sampling.batched(text))

    targets = {}
    for names in recipe.groups(model, selection.chosen):
        floats = [model.get_submodule(name) for name in names]
        for name, original, packed in zip(names, floats, recipe.pack(floats), strict=True):
            placement.inherit(packed, original)
            targets[name] = Target(name, original, packed)
    bar = tqdm(None, "Calibrating", len(targets), unit="layer", disable=not progress)
    with bar, evaluating(model):
        calibrator = Calibrator(model, targets, selection.chosen, batches, device, bar.update)
        _fit(calibrator)

    with contextlib.ExitStack() as undo:
        for name, aliases in selection.chosen.items():
            substitute(undo, model, dict.fromkeys(aliases, targets[name].packed))
        undo.pop_all()
    conclude(model, recipe, selection)
    report_uncalibrated([name for name in targets if name not in calibrator.reached])


def _fit(calibrator: Calibrator) -> None:
    model, names = calibrator.model, list(calibrator.targets)
    stack = Stack.find(model, set(names), calibrator.batches, calibrator.device)
    if stack is None:
        _logger.warning(
            "The layers of %s cannot be run one at a time, so each is calibrated on its input in "
            "the float model",
            type(model).__name__,
        )
        calibrator.fit_independently(names)
        return
    within = {module for layer in stack.layers for module in layer.modules()}
    outside = [name for name in names if calibrator.targets[name].original not in within]
    calibrator.fit_independently(outside)
    calibrator.fit_in_order(stack, outside)


def _check_request(
    model: Module, recipe: Recipe, is_sampled: bool, device: object, seed: object
) -> None:
    if recipe.rule != "search":
        raise ValueError(
            f"rule must be 'search' with calibration, which searches for each block's scale, "
            f"got {recipe.rule!r}"
        )
    if not isinstance(seed, int):
        raise TypeError(f"seed must be an int, got {type(seed).__name__}")
    if is_sampled and not sampling.is_language_model(model):
        raise ValueError(
            f"calibration='auto' needs a causal language model, got {type(model).__name__}; "
            "pass batches of its arguments instead"
        )
    if any(each.is_meta for each in model.parameters()):
        raise ValueError(
            "calibration needs the model's weights in memory, but some are offloaded or on the "
            "meta device; load the model on the CPU, and pass device= to work on a GPU"
        )
    if device is not None and any(hasattr(each, "_hf_hook") for each in model.modules()):
        raise ValueError(
            f"device must be None for a model that accelerate has placed, got {device!r}"
        )
