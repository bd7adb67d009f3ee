"""torch.compile(model, backend="mps_ops"): runs our compiler over Dynamo's own graph.

It goes before autograd, whose graphs differ between a Mac and the simulator. Each region is
lowered for the sizes that it meets.
"""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from mps_ops.codegen.operations import STORED_AS
from mps_ops.compiler.ir.nodes import Unfusable, float_node
from mps_ops.compiler.lowering import Lowering, is_on_python_values
from mps_ops.compiler.lowering.rules import RULES, Options
from mps_ops.compiler.trees import leaves, mapped
from mps_ops.frontend import bhwc, dynamic_sizes
from mps_ops.frontend.calls import Call, Ref, Role, is_ours, node_for, traced_sizes
from mps_ops.frontend.script import Script
from mps_ops.runtime import private_torch, settings
from mps_ops.runtime.causes import Cause

_PURE_MODULES = ("_operator", "operator", "math", "builtins")
_LONGEST_CONSTANT = 2**16


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], **given: Any
) -> Callable[..., Any]:
    if unknown := given.get("options"):
        message = f"the backend mps_ops has no options, and ignores {', '.join(map(repr, unknown))}"
        warnings.warn(message, stacklevel=1)
    graph = list(module.graph.nodes)
    examples = {Ref(slot): private_torch.example_value(node) for slot, node in enumerate(graph)}
    if not any(map(is_ours, leaves(Tensor, list(examples.values())))):
        return module.forward
    refs = dict(zip(graph, examples, strict=True))
    working = [node for node in graph if node.op not in ("placeholder", "output")]
    made = leaves(Tensor, [examples[refs[node]] for node in working])
    records = any(tensor.requires_grad for tensor in made)
    calls = [_call_of(module, node, refs, examples, records) for node in working]
    calls, constants = _with_constant_ranges(calls, examples)
    calls = dynamic_sizes.adapted(list(_with_transforms_on_aten(calls)), graph, examples)
    results = mapped(fx.Node, refs.__getitem__, graph[-1].args[0])
    options = Options(
        prefer_aten_until_tuned=True,
        save_matmuls=True,
        channels_last=bhwc.is_safe(calls, leaves(Ref, results), examples),
    )
    if options.channels_last:
        calls, copies = bhwc.with_layouts_restored(calls, leaves(Ref, results), examples)
        results = bhwc.replaced(results, copies)

    inputs = [refs[node] for node in graph if node.op == "placeholder"]
    script = Script([*inputs, *constants], calls, [results], options)
    left = ", ".join(sorted({call.name for call in script.aten_calls})) or "nothing"
    settings.debug(
        settings.LAUNCHES, f"compiled a graph of {len(calls)} calls, leaving to stock: {left}"
    )

    fixed = tuple(constants.values())
    return lambda *values: script.run(values + fixed)[0]


def _with_constant_ranges(
    calls: Sequence[Call], examples: dict[Ref, Any]
) -> tuple[list[Call], dict[Ref, Tensor]]:
    """Makes each short arange once, so that the positions of a cache cost no launch."""
    changed, constants, refs = [], {}, dict[str, Ref]()
    for call in calls:
        example = examples[call.result]
        is_fixed = call.function is torch.arange and not call.reads and is_ours(example)
        is_plain = is_fixed and example.dtype in STORED_AS and not example.requires_grad
        if is_plain and example.numel() <= _LONGEST_CONSTANT:
            kwargs = {**call.kwargs, "device": example.device, "dtype": example.dtype}
            ref = refs.setdefault(repr((call.args, kwargs)), Ref(len(examples)))
            if ref not in constants:
                with torch.inference_mode(False):
                    constants[ref], examples[ref] = torch.arange(*call.args, **kwargs), example
            call = Call(Tensor.clone, (ref,), {}, call.result, Role.FUSABLE)
        changed.append(call)
    return changed, constants


def _call_of(
    module: fx.GraphModule,
    node: fx.Node,
    refs: dict[fx.Node, Ref],
    examples: dict[Ref, Any],
    records: bool,
) -> Call:
    args, kwargs = mapped(fx.Node, refs.__getitem__, (node.args, node.kwargs))
    function: Any = node.target
    if node.op == "get_attr":
        return Call(operator.attrgetter(function), (module,), {}, refs[node], Role.PYTHON)
    if subgraph := private_torch.checkpointed_graph(module, node):
        run = compile_graph(subgraph, ())

        def _checkpointed(*values: Any) -> Any:
            return checkpoint(run, *values, use_reentrant=False)

        return Call(_checkpointed, args[1:], {}, refs[node])
    if node.op == "call_module":
        function = module.get_submodule(function)
    elif node.op == "call_method":
        function = _method(function, examples[args[0]] if isinstance(args[0], Ref) else args[0])
    return _with_role(Call(function, args, kwargs, refs[node]), examples, records)


def _with_transforms_on_aten(calls: Iterable[Call]) -> Iterator[Call]:
    """The graph may have a vmap of its own, as associative_scan's has. No kernel can run in it."""
    depth = 0
    for call in calls:
        depth += private_torch.transform_depth_change(call.name)
        yield call._replace(role=Role.ATEN) if depth and call.role is Role.FUSABLE else call


def _method(name: str, receiver: Any) -> Callable[..., Any]:
    if isinstance(receiver, Tensor) and hasattr(Tensor, name):
        return getattr(Tensor, name)  # type: ignore[no-any-return]
    return lambda receiver, *args, **kwargs: getattr(receiver, name)(*args, **kwargs)


def _with_role(call: Call, examples: dict[Ref, object], records: bool) -> Call:
    """Decides who runs the call. Only a crash is a fallback: dropout, say, was never ours."""
    arguments = mapped(Ref, examples.__getitem__, (call.args, call.kwargs))
    tensors = leaves(Tensor, arguments)
    if is_on_python_values(call.function, arguments[0], tensors):
        module = getattr(call.function, "__module__", None)
        is_pure = module in _PURE_MODULES or call.name.startswith("sym_")
        return call._replace(role=Role.PYTHON if is_pure else Role.ATEN)
    if call.function not in RULES or not any(map(is_ours, tensors)):
        return call
    # Whether autocast is on there is known only at run time, and a matmul's dtypes may need it.
    for autocast in None, torch.bfloat16:
        try:
            stand_ins = mapped(
                (Tensor, torch.SymInt, torch.SymBool, torch.SymFloat), _stand_in, arguments
            )
            Lowering(Options(), autocast, records).call(call.function, *stand_ins)
        except Unfusable as declined:
            reason = str(declined) if declined.cause is Cause.INTERNAL_ERROR else None
            call = call._replace(reason=reason, cause=declined.cause)
        else:
            gives_tensors = leaves(Tensor, examples[call.result]) or call.may_change_tensors
            return call._replace(role=Role.FUSABLE if gives_tensors else Role.PYTHON, reason=None)
    return call


def _stand_in(value: Any) -> Any:
    if isinstance(value, Tensor):
        return node_for(value, 0, traced_sizes(value.shape), traced_sizes(value.stride()))
    return float_node() if isinstance(value, torch.SymFloat) else traced_sizes([value])[0]
