"""A pass for vLLM's compiler, which folds the small kernels between our products into them.

    gemm, SiLU and multiply              ->  swiglu
    gemm, add and RMS norm, gemm/swiglu  ->  gemm_add, norm_gemm/norm_swiglu

Each fold saves a launch, and lets our launches overlap. It works on the graph, so it serves any
model that has these steps, and leaves alone whatever stands between them: an adapter, a bias that
is added later, or tensor parallelism's all-reduce.
"""

import operator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm.compilation.passes.inductor_pass import InductorPass

from torch_fp4.integrations._vllm import policy

Node = Any  # of torch.fx, whose arguments are typed as anything that a graph can hold
aten, fp4, prims = torch.ops.aten, torch.ops.fp4, torch.ops.prims

# vLLM runs the pass that it finds here after its own, and before it lowers its norms.
_HOOK = "post_grad_custom_post_pass"
_WITH_NORM = {fp4.gemm.default: fp4.norm_gemm.default, fp4.swiglu.default: fp4.norm_swiglu.default}


def installed_in(config: Any) -> "FusionPass":
    options = config.compilation_config.inductor_compile_config
    if not isinstance(found := options.get(_HOOK), FusionPass):
        found = options[_HOOK] = FusionPass(users_pass=found)
    return found


class FusionPass(InductorPass):
    def __init__(self, users_pass: Any = None) -> None:
        self._users_pass = users_pass
        self.served_layers = 0

    def __call__(self, graph: Graph) -> None:
        if self._users_pass:
            self._users_pass(graph)
        try:
            for target, fold in (
                (aten.reshape.default, _fold_reshape),
                (aten.mul.Tensor, _fold_gate),
                (torch.ops.vllm_ir.fused_add_rms_norm.default, _fold_adding_norm),
                (torch.ops.vllm_ir.rms_norm.default, _fold_norm_of_sum),
            ):
                for node in graph.find_nodes(op="call_function", target=target):
                    fold(graph, node)
                graph.eliminate_dead_code()
        except Exception as error:
            # The graph is right after every step of a fold, so the engine can go on with it.
            policy.logger.warning("torch_fp4 stops fusing: %s.", policy.unforeseen(error))

    def uuid(self) -> str:
        """Part of the key of vLLM's cache, which so keeps our graphs apart from its own."""
        sources = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
        users = [str(self._users_pass.uuid())] if self._users_pass else []
        return str(self.hash_source(*sources, *users, str(self.served_layers)))


def _fold_reshape(graph: Graph, result: Node) -> None:
    """transformers' code flattens the tokens around each product, which takes any shape anyway."""
    gemm, sizes = result.args
    if not _is_plain_gemm(gemm) or len(gemm.users) > 1:
        return
    if not statically_known_true(_value(gemm).shape[-1] == _value(result).shape[-1]):
        return
    x = _arguments(gemm)["x"]
    wanted = _value(x).reshape(*_value(result).shape[:-1], _value(x).shape[-1])
    if _calls(x, aten.reshape.default) and _is_alike(_value(x.args[0]), wanted):
        x = x.args[0]
    else:
        with graph.inserting_before(result):
            x = graph.call_function(aten.reshape.default, (x, [*sizes[:-1], wanted.shape[-1]]))
        x.meta["val"] = wanted
    _replace(graph, result, fp4.gemm.default, _arguments(gemm) | {"x": x})


def _fold_gate(graph: Graph, product: Node) -> None:
    activated, up = product.args
    gate = _input_of_silu(activated)
    if not (_calls(gate, aten.slice.Tensor) and _calls(up, aten.slice.Tensor)):
        return
    gemm = gate.args[0]
    if not _is_plain_gemm(gemm) or set(gemm.users) != {gate, up}:
        return
    if len(activated.users) > 1 or len(up.users) > 1:
        return
    if _value(product).dtype != _value(gemm).dtype:
        return
    n = _value(gemm).shape[-1]
    if (_columns(gate), _columns(up)) == (range(n // 2), range(n // 2, n)):
        _replace(graph, product, fp4.swiglu.default, _arguments(gemm))


def _input_of_silu(result: Any) -> Any:
    """Versions of torch decompose SiLU as x * sigmoid(x) or as x / (exp(-x) + 1), in float32."""
    node = _before_cast(result)
    if _calls(node, aten.mul.Tensor):
        x, sigmoid = node.args
        is_silu = _calls(sigmoid, aten.sigmoid.default) and sigmoid.args[0] is x
    elif _calls(node, aten.div.Tensor):
        x, sum = node.args
        exp = sum.args[0] if _calls(sum, aten.add.Tensor) and sum.args[1] == 1 else None
        negated = exp.args[0] if exp and _calls(exp, aten.exp.default) else None
        is_silu = negated is not None and _calls(negated, aten.neg.default) and negated.args[0] is x
    else:
        return None
    return _before_cast(x) if is_silu else None


def _columns(part: Node) -> range | None:
    """Those that a slice of the last dimension takes."""
    given, whole = _arguments(part), _value(part.args[0])
    if given["dim"] not in (-1, whole.ndim - 1):
        return None
    bounds = [given.get(name) for name in ("start", "end", "step")]
    is_static = all(isinstance(each, int | None) for each in bounds)
    return range(whole.shape[-1])[slice(*bounds)] if is_static else None


def _fold_adding_norm(graph: Graph, norm: Node) -> None:
    results = {user.args[1]: user for user in norm.users if user.target is operator.getitem}
    if (
        0 in results
        and (total := _fold_sum_and_norm(graph, norm, norm, results[0]))
        and 1 in results
    ):
        results[1].replace_all_uses_with(total)


def _fold_norm_of_sum(graph: Graph, norm: Node) -> None:
    sum = _arguments(norm)["x"]
    is_sum = _calls(sum, aten.add.Tensor) and not sum.kwargs
    if is_sum and (total := _fold_sum_and_norm(graph, sum, norm, norm)):
        sum.replace_all_uses_with(total)


def _fold_sum_and_norm(graph: Graph, adding: Node, norm: Node, normalized: Node) -> Node | None:
    """Returns the new sum. It needs our products on both sides, or a kernel would stay."""
    given, terms = _arguments(norm), adding.args[:2]
    before, residual = terms if _is_plain_gemm(terms[0]) else terms[::-1]
    if not _is_plain_gemm(before) or len(before.users) > 1 or before is residual:
        return None
    if not isinstance(residual, torch.fx.Node) or not _is_alike(_value(residual), _value(before)):
        return None
    if "weight" not in given or "variance_size" in given or len(normalized.users) != 1:
        return None
    after = next(iter(normalized.users))
    if not (_is_plain_gemm(after) or _calls(after, fp4.swiglu.default)):
        return None

    with graph.inserting_before(adding):
        total = _call(graph, fp4.gemm_add.default, _arguments(before) | {"residual": residual})
    total.meta["val"] = _value(before)
    own = {"x": total, "eps": given["epsilon"], **_norm_weight(given["weight"])}
    _replace(graph, after, _WITH_NORM[after.target], _arguments(after) | own)
    return total


def _norm_weight(weight: Node) -> dict[str, Any]:
    """Norms like Gemma's add one to their weight, which would be a kernel of its own."""
    if _calls(weight, aten.add.Tensor) and weight.args[1] == 1 and not weight.kwargs:
        return {"norm_weight": _before_cast(weight.args[0]), "norm_shift": 1.0}
    return {"norm_weight": weight}


def _is_plain_gemm(node: Any) -> bool:
    """As our linear layers call it. The fused ops take no more than this."""
    plain = {"x", "w", "w_scale", "w_global_scale", "bias", "format", "precision"}
    if not _calls(node, fp4.gemm.default):
        return False
    return set(given := _arguments(node)) <= plain and _value(given["w"]).ndim == 2


def _is_alike(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and statically_known_true(sym_eq(a.shape, b.shape))


def _calls(node: Any, target: Any) -> bool:
    return isinstance(node, torch.fx.Node) and node.target is target


def _before_cast(node: Any) -> Any:
    return node.args[0] if _calls(node, prims.convert_element_type.default) else node


def _value(node: Any) -> Any:
    return node.meta["val"]


def _arguments(node: Any) -> dict[str, Any]:
    """By name, without those that are None."""
    names = (each.name for each in node.target._schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return {name: value for name, value in given.items() if value is not None}


def _call(graph: Graph, op: Any, given: dict[str, Any]) -> Node:
    schema = op._schema.arguments
    args = tuple(given.get(each.name) for each in schema if not each.kwarg_only)
    kwargs = {each.name: given[each.name] for each in schema[len(args) :] if each.name in given}
    return graph.call_function(op, args, kwargs)


def _replace(graph: Graph, node: Node, op: Any, given: dict[str, Any]) -> None:
    with graph.inserting_before(node):
        fused = _call(graph, op, given)
    fused.meta["val"] = _value(node)
    node.replace_all_uses_with(fused)
