"""The public names, signatures, schemas and flags of the torch_fp4 that is imported."""

import argparse
import importlib
import inspect

import torch

from torch_fp4 import _cli

MODULES = ("", ".contest", ".layouts", ".nn", ".parallel")
PUBLIC_OPS = ("gemm", "gemv", "grouped_gemm", "swiglu", "grouped_swiglu", "quantize", "dequantize")


def parameters_of(function):
    """Each parameter's name, kind and default."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def signatures():
    found = {}
    for module in (importlib.import_module(f"torch_fp4{name}") for name in MODULES):
        for name in module.__all__:
            member, path = getattr(module, name), f"{module.__name__}.{name}"
            if callable(member):
                found[path] = parameters_of(member)
            for attribute, method in inspect.getmembers(member, inspect.isroutine):
                is_ours = str(getattr(method, "__module__", "")).startswith("torch_fp4")
                if inspect.isclass(member) and is_ours and not attribute.startswith("_"):
                    found[f"{path}.{attribute}"] = parameters_of(method)
    return found


def schemas():
    ops = (getattr(torch.ops.fp4, name) for name in PUBLIC_OPS)
    return [str(getattr(op, overload)._schema) for op in ops for overload in op.overloads()]


def flags():
    """For each command, each argument's count of values and its choices."""
    found = {}
    for name, command in _cli._COMMANDS.items():
        command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        found[name] = {
            spelling: {
                "values": action.nargs,
                "required": action.required,
                "choices": action.choices and [str(each) for each in action.choices],
            }
            for action in parser._actions
            for spelling in action.option_strings or [action.metavar or action.dest]
        }
    return found
