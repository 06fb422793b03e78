"""Watches one run op by op, and follows each out-of-range value back to the op that made it.

To watch only the layers' outputs would miss an overflow inside a layer. It would also blame the
first layer that a NaN reaches, which need not be where it began.
"""

import contextlib
import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from kerasmp._internal import formats, validation
from kerasmp._keras import layer_tree
from kerasmp.analysis.diagnosis.recording import statistics
from kerasmp.backend import Tensor, inspector, structures
from kerasmp.sandbox import calls

LOSS = "(loss)"
SAMPLE = 512
# An attention mask adds -1e4, -3e4 or less to the scores that it hides.
_MASK = 1e4
_NO_ARITHMETIC = {
    *("Cast", "Identity", "Reshape", "Squeeze", "ExpandDims", "StopGradient", "Pack"),
    *("Transpose", "BroadcastTo", "StridedSlice"),
}


@dataclasses.dataclass(eq=False)
class RangeViolation:
    """Describes an op that made a value beyond the limit out of values within the limit.

    Attributes:
        path: The layer that ran the op.
        op: The op's name.
        source: What did not fit: "activation", "constant", "weight" or "input".
        peak: The largest magnitude in the op's result.
        makers: The layers whose results the op read.
        rows: The rows of the batch that are out of range, if the value has the batch's first axis.
        touched: The layers that the value went on to reach.
    """

    path: str
    op: str
    source: str
    peak: float
    makers: frozenset[str]
    rows: tuple[int, ...]
    touched: set[str]


@dataclasses.dataclass
class Call:
    """Describes one finished call of a layer, or of a `keras.ops` node.

    Attributes:
        path: The layer's path.
        samples: A sample of the values in each output.
        inside: The range violations that happened during the call.
        escaped: The range violations that reach its outputs.
        harmful: Whether its outputs hold values beyond the limit, other than a mask's.
        makers: The layers whose results it was given.
    """

    path: str
    samples: list[np.ndarray]
    inside: list[RangeViolation]
    escaped: list[RangeViolation]
    harmful: bool
    makers: frozenset[str]


class _Mark(NamedTuple):
    """Holds what the watcher knows about one tensor.

    Attributes:
        source: What it comes from: "activation", "constant", "weight" or "input".
        violations: The range violations that have reached it.
        makers: The layers whose results it was computed from.
        computed_by: The layer and the name of the last op that did arithmetic on it.
        size: Its largest magnitude if it is an activation, without the values of a mask.
        is_masked: Whether a mask's large negative values have been added to it.
        missing: The kinds of non-finite values from the user's data that it holds, out of "nan",
            "inf" and "-inf".
    """

    source: str = "constant"
    violations: tuple[RangeViolation, ...] = ()
    makers: frozenset[str] = frozenset()
    computed_by: tuple[str, str] = ("", "")
    size: float = 0.0
    is_masked: bool = False
    missing: frozenset[str] = frozenset()


class _Operands(NamedTuple):
    """Sums up the operands of one op: the mark that its results inherit, and its constants."""

    mark: _Mark
    constants: list[float]


class Taps(Protocol):
    """Lets a run act at each layer's arguments and outputs. `taps.py` implements it."""

    def on_arguments(self, path: str, args: Any, kwargs: Any) -> tuple[Any, Any]: ...

    def on_output(self, path: str, tensor: Tensor) -> Tensor: ...

    def owner_outside_layers(self) -> str | None:
        """Returns the path to blame for an op outside all layers, or None to ignore the op."""


class RangeWatcher(calls.Watcher):
    """Collects the range violations and the layer calls of one run on a batch of `rows` samples.

    `limit` is the largest magnitude that counts as in range. Inf and NaN never do.

    Attributes:
        outputs: Samples of the outermost calls' results, with a row for each of the batch's.
        tiny_constants: For each layer that has one, a constant that float16 rounds to zero.
        fullness: For each layer, its largest finite 16-bit activation.
    """

    def __init__(self, operations: calls.Operations, limit: float, rows: int, taps: Taps) -> None:
        super().__init__(operations)
        self.calls: dict[tuple[str, int], Call] = {}
        self.violations: list[RangeViolation] = []
        self.outputs: list[np.ndarray] = []
        self.reaching_outputs: list[RangeViolation] = []
        self.tiny_constants: dict[str, float] = {}
        self.narrow_loss_op: str | None = None
        self.adds_narrow_loss = False
        self.fullness: dict[str, float] = {}
        self._limit = limit
        self._rows = rows
        self._taps = taps
        self._marks: dict[int, _Mark] = defaultdict(_Mark)
        self._marks.update(dict.fromkeys(self.weight_ids(), _Mark("weight")))
        self._casts: dict[int, RangeViolation] = {}
        self._counts: Counter[str] = Counter()
        self._paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused = self._paused
        self._paused = True
        try:
            yield
        finally:
            self._paused = was_paused

    def mark_inputs(self, x: Any) -> None:
        for tensor in structures.tensors_in(x):
            size = 0.0
            missing = frozenset[str]()
            if structures.is_float(tensor):
                size, missing = statistics.peak_without(tensor, statistics.NOT_FINITE)
            violations = []
            if not self._within(size):
                violations = [
                    self._record_violation(
                        layer_tree.ROOT, "Input", "input", tensor, frozenset(), missing
                    )
                ]
            self._marks[inspector.tensor_id(tensor)] = _Mark(
                "input", tuple(violations), missing=missing
            )

    def violations_of(self, structure: Any) -> list[RangeViolation]:
        return _violations(map(self._mark, structures.floats_in(structure)))

    def on_op(
        self, op: str, inputs: Sequence[Any], outputs: Sequence[Any], multiplications: int
    ) -> None:
        """Measures an op's results, and passes the marks of its inputs on to them."""
        path = self.stack[-1] if self.stack else self._taps.owner_outside_layers()
        outputs = [o for o in outputs if inspector.is_dense(o) and inspector.has_values(o)]
        if self._paused or path is None or not outputs:
            return
        read = self._read_by(path, op, inputs)
        for output in outputs:
            mark = self._mark_result(path, op, read, output)
            self._marks[inspector.tensor_id(output)] = mark
            self._note_fullness(path, output, mark.size)
            if path == LOSS and formats.is_16_bit(output.dtype) and op not in _NO_ARITHMETIC:
                self.narrow_loss_op = self.narrow_loss_op or op
        for violation in read.mark.violations:
            violation.touched.add(path)
        for constant in read.constants:
            if 0 < constant <= formats.FLOAT16.smallest / 2:
                self.tiny_constants.setdefault(path, constant)

    def on_call(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a layer, and notes which range violations arose in it or reached it."""
        given = structures.floats_in((args, kwargs))
        first = len(self.violations)
        dtype = getattr(self._operations[path], "compute_dtype", None)
        for tensor in given:
            self._note_fullness(path, tensor, self._mark(tensor).size)
            # Keras casts a layer's inputs just before its `call`, so an overflow in that cast has
            # been blamed on the parent. It belongs to this layer.
            cast = self._casts.pop(inspector.tensor_id(tensor), None)
            if cast and formats.dtype_name(tensor.dtype) == dtype:
                cast.path = path
                cast.op = "Cast"
                first = min(first, self.violations.index(cast))
        for violation in self.violations_of(given):
            violation.touched.add(path)
        makers = frozenset().union(*(self._mark(tensor).makers for tensor in given))
        with self.paused():
            args, kwargs = self._taps.on_arguments(path, args, kwargs)
        outputs = call(*args, **kwargs)
        if not all(map(inspector.has_values, structures.floats_in(outputs))):
            return outputs
        self._note_call(path, outputs, self.violations[first:], makers)
        return structures.map_floats(lambda tensor: self._pass_on(path, tensor), outputs)

    def on_loss(self, path: str, loss: Tensor) -> None:
        self.adds_narrow_loss |= formats.is_16_bit(loss.dtype)

    def _read_by(self, path: str, op: str, inputs: Sequence[Any]) -> _Operands:
        marks = [self._mark(value) for value in inputs if inspector.is_dense(value)]
        constants = self._constants(inputs)
        mark = _Mark(
            source=_source(op, marks),
            violations=tuple(_violations(marks)),
            makers=frozenset().union(*(mark.makers for mark in marks)),
            computed_by=marks[0].computed_by if op in _NO_ARITHMETIC and marks else (path, op),
            size=marks[0].size if marks else 0.0,
            is_masked=any(mark.is_masked for mark in marks) or max([0.0, *constants]) >= _MASK,
            missing=frozenset().union(*(mark.missing for mark in marks)),
        )
        return _Operands(mark, constants)

    def _mark_result(self, path: str, op: str, read: _Operands, output: Tensor) -> _Mark:
        """Returns the mark for one of an op's results."""
        source, inherited, makers, computed_by, size, is_masked, missing = read.mark
        violations = inherited if formats.dtype_name(output.dtype) == "variant" else ()
        only_moves = op in _NO_ARITHMETIC and op != "Cast" and source != "weight" and not inherited
        is_float = structures.is_float(output)
        if is_float and not only_moves:
            # Arithmetic can turn the data's own Inf into NaN, or into an Inf of the other sign.
            excused = statistics.NOT_FINITE if missing - {"nan"} else missing
            size, missing = statistics.peak_without(output, excused)
            if not self._within(size):
                violations = inherited or (self._blame(path, op, read, output),)
            is_masked = is_masked and not size < _MASK / 2
            if is_masked:
                size = statistics.highest(output)
        size = size if is_float and source in ("activation", "input") else 0.0
        return _Mark(
            source,
            violations,
            makers,
            computed_by,
            size,
            is_masked,
            missing if is_float else frozenset(),
        )

    def _blame(self, path: str, op: str, read: _Operands, output: Tensor) -> RangeViolation:
        """Records the range violation of an op whose operands were still in range."""
        mark = read.mark
        limit = min(self._limit, _largest(output))
        is_activation = mark.source == "activation"
        if op == "Cast":
            is_constant = is_activation and mark.is_masked and _is_mask(output, limit)
        else:
            is_constant = any(not constant <= limit for constant in read.constants)
        # Keras may run an op in float32 and then cast its result, as it does on PyTorch's CPU. The
        # op is to blame then, and not the cast.
        blamed_op = mark.computed_by[1] if mark.computed_by[0] == path and is_activation else op
        source = "constant" if is_constant else mark.source
        violation = self._record_violation(
            path, blamed_op, source, output, mark.makers, mark.missing
        )
        if op == "Cast":
            self._casts[inspector.tensor_id(output)] = violation
        return violation

    def _note_call(
        self, path: str, outputs: Any, inside: list[RangeViolation], makers: frozenset[str]
    ) -> None:
        tensors = structures.floats_in(outputs)
        escaped = self.violations_of(outputs)
        harmful = any(
            violation.source != "constant" or not _is_mask(tensor, _largest(tensor))
            for tensor in tensors
            for violation in self._mark(tensor).violations
        )
        samples = [statistics.sample(tensor, SAMPLE) for tensor in tensors]
        self.calls[path, self._counts[path]] = Call(path, samples, inside, escaped, harmful, makers)
        self._counts[path] += 1
        if len(self.stack) == 1:
            self.outputs += [statistics.sample_of_rows(tensor, self._rows) for tensor in tensors]
            self.reaching_outputs += escaped

    def _pass_on(self, path: str, tensor: Tensor) -> Tensor:
        mark = self._mark(tensor)
        operation = self._operations[path]
        # A cast that made this output was the layer's own, and not one for the next layer.
        self._casts.pop(inspector.tensor_id(tensor), None)
        if isinstance(operation, keras.Layer) and not layer_tree.children(operation):
            mark = mark._replace(makers=frozenset([path]))
        with self.paused():
            tensor = self._taps.on_output(path, tensor)
        self._marks[inspector.tensor_id(tensor)] = mark
        return tensor

    def _note_fullness(self, path: str, tensor: Tensor, size: float) -> None:
        if self.fullness.get(path, 0.0) < size < math.inf and formats.is_16_bit(tensor.dtype):
            self.fullness[path] = size

    def _constants(self, inputs: Iterable[Any]) -> list[float]:
        """Returns the magnitudes of the operands that come from neither data nor weights."""
        sizes = [abs(float(value)) for value in inputs if validation.is_number(value)]
        floats = filter(structures.is_float, inputs)
        return sizes + [statistics.peak(t) for t in floats if self._mark(t).source == "constant"]

    def _record_violation(
        self,
        path: str,
        op: str,
        source: str,
        tensor: Tensor,
        makers: frozenset[str],
        missing: frozenset[str],
    ) -> RangeViolation:
        values = statistics.without(inspector.as_numpy(tensor), missing)[0]
        rows = () if source == "weight" else statistics.rows_beyond(values, self._limit, self._rows)
        self.violations.append(
            RangeViolation(
                path, op, source, statistics.peak_without(tensor, missing)[0], makers, rows, {path}
            )
        )
        return self.violations[-1]

    def _mark(self, tensor: Tensor) -> _Mark:
        return self._marks[inspector.tensor_id(tensor)]

    def _within(self, size: float) -> bool:
        return size <= self._limit and math.isfinite(size)


def _source(op: str, marks: list[_Mark]) -> str:
    sources = {mark.source for mark in marks}
    if op in calls.READS_A_WEIGHT:
        return "weight"
    if op in _NO_ARITHMETIC and marks:
        return marks[0].source
    return "activation" if sources & {"input", "activation", "weight"} else "constant"


def _violations(marks: Iterable[_Mark]) -> list[RangeViolation]:
    return list(dict.fromkeys(violation for mark in marks for violation in mark.violations))


def _is_mask(tensor: Tensor, limit: float) -> bool:
    """Says whether a tensor is out of range only on the negative side, as a mask's -1e9 is."""
    return statistics.highest(tensor) <= limit


def _largest(tensor: Tensor) -> float:
    return formats.FORMATS.get(formats.dtype_name(tensor.dtype), formats.FLOAT32).largest
