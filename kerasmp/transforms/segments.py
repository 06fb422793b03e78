"""Recomputes a flat graph, such as a ResNet's, in segments of its nodes.

The backward pass then holds the inside of one segment, and the tensors that cross the cuts before
it. The cuts are chosen to make the largest such sum small.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from kerasmp._keras.calls import Node, nodes_of, outputs_of, with_descendants
from kerasmp._keras.records import note, record_of
from kerasmp.backend import trainer
from kerasmp.transforms import second_run


class Segment(NamedTuple):
    """Holds nodes that run together, and the ids of the tensors that they take and hand on."""

    nodes: list[Node]
    inputs: list[int]
    outputs: list[int]


@trainer.as_written
def run(proceed: Callable[..., Any], graph: Any, inputs: Any, **options: Any) -> Any:
    """Runs a graph in segments, in place of Keras's own walk through it."""
    given = keras.tree.flatten(inputs)
    is_symbolic = any(isinstance(tensor, keras.KerasTensor) for tensor in given)
    if is_symbolic or options.get("call_fn") or not second_run.is_wanted():
        return proceed(graph, inputs, **options)
    prepare = options.get("operation_fn", lambda operation: operation)
    values = dict(zip(map(id, graph.inputs), given, strict=False))
    # The last segment is not recomputed. Its backward pass follows at once, so that would save
    # nothing.
    *earlier, last = _segments(graph)
    for segment in (*earlier, last):
        function = functools.partial(_run_segment, segment, prepare)
        taken = [values[key] for key in segment.inputs]
        operations = [node.operation for node in segment.nodes]
        made = function(taken) if segment is last else second_run.call(function, taken, operations)
        values.update(zip(segment.outputs, made, strict=True))
    return keras.tree.map_structure(lambda tensor: values[id(tensor)], outputs_of(graph))


def _run_segment(segment: Segment, prepare: Callable[[Any], Any], taken: list[Any]) -> list[Any]:
    values = dict(zip(segment.inputs, taken, strict=True))
    for node in segment.nodes:
        args, kwargs = node.arguments.fill_in(values)
        results = keras.tree.flatten(prepare(node.operation)(*args, **kwargs))
        values.update(zip(map(id, node.outputs), results, strict=False))
    return [values[key] for key in segment.outputs]


def _segments(graph: Any) -> list[Segment]:
    nodes = nodes_of(graph)
    last_use = {id(t): place for place, node in enumerate(nodes) for t in node.input_tensors}
    last_use |= dict.fromkeys(map(id, graph.outputs), len(nodes))
    if not record_of(graph).cuts:
        note(graph, cuts=tuple(_cuts(nodes, last_use)))
    segments = []
    for start, stop in itertools.pairwise(record_of(graph).cuts):
        made = dict.fromkeys(id(tensor) for node in nodes[start:stop] for tensor in node.outputs)
        used = dict.fromkeys(id(t) for node in nodes[start:stop] for t in node.input_tensors)
        inputs = [key for key in used if key not in made]
        outputs = [key for key in made if last_use.get(key, -1) >= stop]
        segments.append(Segment(nodes[start:stop], inputs, outputs))
    return segments


def _cuts(nodes: list[Node], last_use: dict[int, int]) -> list[int]:
    """Returns the index of the first node of each segment, followed by the number of nodes."""
    tensors = [tensor for node in nodes for tensor in node.outputs]
    # If the size of an image or a text is unknown, all tensors count as equally large.
    is_known = all(None not in tensor.shape[1:] for tensor in tensors)
    # `crossing` has the size of the tensors that a cut before each node would keep. `inside` has
    # the running total of the activations up to each node.
    crossing = [0] * (len(nodes) + 1)
    inside = [0]
    for place, node in enumerate(nodes):
        sizes = {id(t): math.prod(t.shape[1:]) if is_known else 1 for t in node.outputs}
        for key, size in sizes.items():
            for cut in range(place + 1, min(last_use.get(key, place), len(nodes) - 1) + 1):
                crossing[cut] += size
        parts = max(len(with_descendants([node.operation])), 1)
        inside.append(inside[-1] + sum(sizes.values()) * parts)

    def within(budget: float) -> list[int] | None:
        """Returns the cuts that keep the least while no segment needs more than the budget.

        It returns None if there are no such cuts.
        """
        best: list[tuple[float, list[int]]] = [(0, [0])]
        for stop in range(1, len(nodes) + 1):
            sizes = ((start, inside[stop] - inside[start]) for start in reversed(range(stop)))
            near = itertools.takewhile(lambda pair: pair[1] <= budget, sizes)
            fitting = (best[start] for start, size in near if best[start][0] + size <= budget)
            kept, cuts = min(fitting, default=(math.inf, []))
            best.append((kept + crossing[stop], [*cuts, stop]))
        return best[-1][1] if best[-1][0] < math.inf else None

    budgets = [inside[-1] * 0.95**power for power in reversed(range(128))]
    least = bisect.bisect(budgets, False, key=lambda budget: within(budget) is not None)
    cuts = within(budgets[least]) if nodes else None
    return cuts or [0, 0]
