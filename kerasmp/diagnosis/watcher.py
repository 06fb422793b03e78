"""Watches one eager call op by op, and traces each value that is out of range to where it began.

Layer outputs alone miss an overflow inside a layer, and blame the first layer that a NaN reaches.
"""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasmp._internal import formats, keras_private, validation
from kerasmp.backend import backend
from kerasmp.backend.interface import Tensor
from kerasmp.conversion import calls, layer_paths
from kerasmp.diagnosis import statistics

LOSS = "(loss)"
_SAMPLE = 512
_NO_ARITHMETIC = {"Cast", "Identity", "Reshape", "Squeeze", "ExpandDims", "StopGradient", "Pack"}


@dataclasses.dataclass(eq=False)
class Event:
    """An op that made a value beyond the limit out of values within it."""

    path: str
    op: str
    source: str  # What did not fit: "activation", "constant", "weight" or "input".
    peak: float
    makers: frozenset[str]  # The layers whose results the op read.
    touched: set[str] = dataclasses.field(default_factory=set)  # The layers that its value reached.


@dataclasses.dataclass
class Call:
    """One finished call of a layer or a `keras.ops` node."""

    path: str
    samples: list[np.ndarray]
    inside: list[Event]
    escaped: list[Event]  # Those that reach its outputs.
    harmful: bool  # Its outputs hold values beyond the limit, other than a mask's.
    makers: frozenset[str]


@dataclasses.dataclass(frozen=True)
class _Mark:
    """What is known of a tensor."""

    source: str = "constant"
    events: tuple[Event, ...] = ()
    makers: frozenset[str] = frozenset()


class Watcher:
    """Collects the events and the calls of one run.

    `limit` is the largest magnitude that is in range. Inf and NaN are beyond any.
    """

    def __init__(self, operations: Mapping[str, keras.Operation], limit: float) -> None:
        self.calls: dict[tuple[str, int], Call] = {}
        self.events: list[Event] = []
        self.tiny_constants: dict[str, float] = {}  # By layer: one that float16 rounds to zero.
        self.narrow_loss_op: str | None = None
        self.saw_random_ops = False
        self.on_output: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor
        self.stack = [layer_paths.ROOT]
        self._operations = operations
        self._limit = limit
        self._marks: dict[int, _Mark] = defaultdict(_Mark)
        self._casts: dict[int, Event] = {}
        self._counts: Counter[str] = Counter()
        self._paused = False

    def mark_inputs(self, x: Any) -> None:
        for tensor in calls.tensors_in(x):
            size = statistics.peak(tensor) if formats.is_float(tensor.dtype) else 0.0
            events = () if self._within(size) else (self._event("Input", "input", size),)
            self._marks[backend.inspector().tensor_id(tensor)] = _Mark("input", events)

    def events_of(self, structure: Any) -> list[Event]:
        return _events(map(self._mark, calls.floats_in(structure)))

    def on_op(self, op: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if self._paused:
            return
        inputs = keras.tree.flatten(list(inputs))
        marks = [self._mark(value) for value in inputs if backend.inspector().is_dense(value)]
        makers = frozenset().union(*(mark.makers for mark in marks))
        sources = {mark.source for mark in marks}
        source = "activation" if sources & {"input", "activation"} else "constant"
        if op in ("ReadVariableOp", "ResourceGather"):
            source = "weight"
        elif op in _NO_ARITHMETIC and marks:
            source = marks[0].source
        self.saw_random_ops |= "Random" in op
        inherited = _events(marks)
        constants = self._constants(inputs)
        for output in calls.tensors_in(list(outputs)):
            is_float, events = formats.is_float(output.dtype), []
            if is_float and not self._within(size := statistics.peak(output)):
                limit = min(self._limit, _largest(output))
                unfit = any(not constant <= limit for constant in constants)
                blamed = "constant" if unfit and op != "Cast" else source
                if op == "Cast" and source == "activation" and _is_mask(output, limit):
                    blamed = "constant"
                events = inherited or [self._event(op, blamed, size, makers)]
                if op == "Cast" and not inherited:
                    self._casts[backend.inspector().tensor_id(output)] = events[0]
            elif formats.dtype_name(output.dtype) == "variant":
                events = inherited
            self._marks[backend.inspector().tensor_id(output)] = _Mark(
                source, tuple(events), makers
            )
            if self.stack[-1] == LOSS and formats.is_16_bit(output.dtype):
                self.narrow_loss_op = self.narrow_loss_op or (None if op in _NO_ARITHMETIC else op)
        for event in inherited:
            event.touched.add(self.stack[-1])
        for constant in constants:
            if 0 < constant <= formats.FLOAT16.smallest / 2:
                self.tiny_constants.setdefault(self.stack[-1], constant)

    def on_call(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        operation, first = self._operations[path], len(self.events)
        given = calls.floats_in((args, kwargs))
        for tensor in given:
            # Keras casts a layer's inputs just before its `call`.
            cast = self._casts.pop(backend.inspector().tensor_id(tensor), None)
            if cast and tensor.dtype.name == getattr(operation, "compute_dtype", None):
                cast.path, first = path, min(first, self.events.index(cast))
        for event in self.events_of(given):
            event.touched.add(path)
        # Dropout draws other masks in other dtypes, and then no two runs could be compared.
        if isinstance(operation, keras.Layer) and keras_private.draws_random_numbers(operation):
            kwargs = kwargs | ({"training": False} if kwargs.get("training") else {})
        makers = frozenset().union(*(self._mark(tensor).makers for tensor in given))
        self.stack.append(path)
        try:
            outputs = call(*args, **kwargs)
        finally:
            self.stack.pop()
        self._note_call(path, outputs, self.events[first:], makers)
        return calls.map_floats(lambda tensor: self._pass_on(path, tensor), outputs)

    def _note_call(
        self, path: str, outputs: Any, inside: list[Event], makers: frozenset[str]
    ) -> None:
        tensors, escaped = calls.floats_in(outputs), self.events_of(outputs)
        harmful = any(
            event.source != "constant" or not _is_mask(tensor, _largest(tensor))
            for tensor in tensors
            for event in self._mark(tensor).events
        )
        samples = [statistics.sample(tensor, _SAMPLE) for tensor in tensors]
        self.calls[path, self._counts[path]] = Call(path, samples, inside, escaped, harmful, makers)
        self._counts[path] += 1

    def _pass_on(self, path: str, tensor: Tensor) -> Tensor:
        mark, operation = self._mark(tensor), self._operations[path]
        if isinstance(operation, keras.Layer) and not layer_paths.children(operation):
            mark = dataclasses.replace(mark, makers=frozenset([path]))
        self._paused = True
        try:
            tensor = self.on_output(path, tensor)
        finally:
            self._paused = False
        self._marks[backend.inspector().tensor_id(tensor)] = mark
        return tensor

    def _constants(self, inputs: Iterable[Any]) -> list[float]:
        """The magnitudes of an op's inputs that come from neither the data nor the weights."""
        sizes = [abs(float(value)) for value in inputs if validation.is_number(value)]
        tensors = [t for t in calls.floats_in(list(inputs)) if self._mark(t).source == "constant"]
        return sizes + [statistics.peak(tensor) for tensor in tensors]

    def _event(
        self, op: str, source: str, peak: float, makers: frozenset[str] = frozenset()
    ) -> Event:
        self.events.append(Event(self.stack[-1], op, source, peak, makers, {self.stack[-1]}))
        return self.events[-1]

    def _mark(self, tensor: Tensor) -> _Mark:
        return self._marks[backend.inspector().tensor_id(tensor)]

    def _within(self, size: float) -> bool:
        return size <= self._limit and math.isfinite(size)


def _events(marks: Iterable[_Mark]) -> list[Event]:
    return list(dict.fromkeys(event for mark in marks for event in mark.events))


def _is_mask(tensor: Tensor, limit: float) -> bool:
    """Whether it is out of range on the negative side only, as an attention mask's -1e9 is."""
    return bool(statistics.as_numpy(tensor).astype(np.float32).max() <= limit)


def _largest(tensor: Tensor) -> float:
    return formats.FORMATS.get(tensor.dtype.name, formats.FLOAT32).largest
