"""Works out the most memory that a graph holds at one time, from its ops and their shapes."""

from typing import Any

import tensorflow as tf

from kerasmp.backend.tensorflow import private

# The result of these ops shares the memory of their first input.
_VIEWS = {"Identity", "Reshape", "ExpandDims", "Squeeze", "StopGradient", "EnsureShape", "Bitcast"}
_HELD_ELSEWHERE = {"ReadVariableOp", "Const", "ZerosLike", "Placeholder"}
_READS_ONLY_SHAPES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_IN_PLACE = {
    *("AddV2", "AddN", "BiasAdd", "Sub", "Mul", "RealDiv", "Neg", "Exp", "Log", "Square", "Erf"),
    *("Relu", "Tanh", "Sigmoid", "Softmax", "SelectV2", "Maximum", "Minimum", "Pow", "Rsqrt"),
    *("ReluGrad", "TanhGrad", "SigmoidGrad", "SparseSoftmaxCrossEntropyWithLogits"),
}


def peak_bytes(graph: Any) -> int:
    """Returns a graph's peak of memory, without its variables and its inputs.

    TensorFlow may run an op as soon as its inputs exist, or as late as the order of the code
    allows. This returns the larger peak of those two orders.
    """
    ops = _needed(graph)
    depths = dict[tf.Operation, int]()
    for op in ops:
        sources = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        depths[op] = max((depths.get(source, 0) + 1 for source in sources), default=0)
    inside = {op: _inside(op) for op in ops}
    return max(_peak(graph, order, inside) for order in (ops, sorted(ops, key=depths.__getitem__)))


def _peak(graph: Any, ops: list[tf.Operation], inside: dict[tf.Operation, int]) -> int:
    """Returns the peak for one order of the ops.

    An op in `_IN_PLACE` writes into an input that nothing else needs any more, as its kernel does.
    """
    owner: dict[str, str] = {}
    last_use: dict[str, int] = {}
    for time, op in enumerate(ops):
        if op.type not in _READS_ONLY_SHAPES:
            for tensor in op.inputs:
                last_use[owner.get(tensor.name, tensor.name)] = time
        if op.type in _VIEWS or (op.type == "Cast" and op.inputs[0].dtype == op.outputs[0].dtype):
            owner[op.outputs[0].name] = owner.get(op.inputs[0].name, op.inputs[0].name)
    last_use |= {owner.get(tensor.name, tensor.name): len(ops) for tensor in graph.outputs}

    live: dict[str, int] = {}
    peak = 0
    total = 0
    for time, op in enumerate(ops):
        names = {owner.get(tensor.name, tensor.name) for tensor in op.inputs}
        dying = [live.pop(name) for name in names if name in live and last_use[name] == time]
        made = {}
        if op.type not in _HELD_ELSEWHERE:
            made = {t.name: _bytes(t) for t in op.outputs if t.name not in owner}
        reused = 0
        if op.type in _IN_PLACE:
            reused = max(set(dying) & set(made.values()), default=0)
        peak = max(peak, total + sum(made.values()) - reused + inside[op])
        kept = {name: size for name, size in made.items() if name in last_use}
        live |= kept
        total += sum(kept.values()) - sum(dying)
    return peak


def _needed(graph: Any) -> list[tf.Operation]:
    writes = [op for op in graph.get_operations() if op.type.startswith("Assign")]
    pending = [*writes, *(tensor.op for tensor in graph.outputs)]
    found = set()
    while pending:
        op = pending.pop()
        if op not in found:
            found.add(op)
            pending += [tensor.op for tensor in op.inputs]
    return [op for op in graph.get_operations() if op in found]


def _inside(op: tf.Operation) -> int:
    """Returns what a loop's body, a branch or a called function needs beyond the op's results."""
    inner = max(map(peak_bytes, private.graphs_called_by(op)), default=0)
    return max(inner - sum(map(_bytes, op.outputs)), 0) if "Call" in op.type else inner


def _bytes(tensor: tf.Tensor) -> int:
    is_plain = tensor.dtype.is_numeric or tensor.dtype.is_bool
    return (tensor.shape.num_elements() or 0) * tensor.dtype.size if is_plain else 0
