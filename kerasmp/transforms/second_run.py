"""Calls layers so that they keep only their inputs, and run again in the backward pass.

Both runs are the same pure function of the inputs and the weights. That function reads state, such
as seeds, as it was before the first run. What it writes, and the losses that it adds, count only
once. The second run also finds Python attributes and random generators as the first did.

Layers whose first run cannot be repeated exactly are run plainly, and keep their activations.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

import keras
import numpy as np

from kerasmp._internal import tables
from kerasmp._keras import running
from kerasmp._keras.calls import (
    RecordingScope,
    Surroundings,
    attach_mask,
    mask_of,
    with_descendants,
)
from kerasmp._keras.interception import has_own
from kerasmp._keras.layers import attach_logits, logits_of, own_weights
from kerasmp._keras.python_state import PythonState
from kerasmp._keras.records import note, record_of
from kerasmp._keras.stock_layers import is_keras_class
from kerasmp._keras.variables import scope_mapping
from kerasmp.backend import Tensor, backend, inspector, structures, trainer
from kerasmp.backend.errors import catching
from kerasmp.backend.interfaces.training import Results, Tensors

# A variable with at most this many elements is small enough to copy.
_SMALL = 2**12
_TRIALS = 4
_ROUNDING = 1e-3


@dataclasses.dataclass(frozen=True)
class _Hole:
    """Takes the place of a tensor in a `Layout`.

    It has the places of the tensor, of its mask and of its logits. A place says whether the tensor
    is in the list of floats or in the other list, and gives its index there.
    """

    places: tuple[tuple[bool, int] | None, ...]


@final
class Layout:
    """Takes the tensors out of a structure, and can put the structure together again.

    It also restores the masks and the logits that Keras has attached. It holds no tensor itself.
    """

    def __init__(self, structure: Any, floats: Tensors, others: Tensors) -> None:
        """Appends the structure's float tensors to `floats`, and its other tensors to `others`."""
        places: dict[int, tuple[bool, int]] = {}

        def place(tensor: Tensor) -> tuple[bool, int] | None:
            if not inspector.is_dense(tensor):
                return None
            if id(tensor) not in places:
                is_float = structures.is_float(tensor)
                group = floats if is_float else others
                places[id(tensor)] = is_float, len(group)
                group.append(tensor)
            return places[id(tensor)]

        def hole(leaf: Any) -> Any:
            if not inspector.is_dense(leaf):
                return leaf
            return _Hole((place(leaf), place(mask_of(leaf)), place(logits_of(leaf))))

        self.skeleton = keras.tree.map_structure(hole, structure)

    def assemble(self, floats: Sequence[Tensor], others: Sequence[Tensor]) -> Any:
        def tensor_at(place: tuple[bool, int] | None) -> Any:
            if place is None:
                return None
            is_float, index = place
            return floats[index] if is_float else others[index]

        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, _Hole):
                return leaf
            tensor, mask, logits = map(tensor_at, leaf.places)
            if mask is not None:
                attach_mask(tensor, mask)
            if logits is not None:
                attach_logits(tensor, logits)
            return tensor

        return keras.tree.map_structure(filled, self.skeleton)


@final
class Weights:
    """Turns variables into arguments of a pure function.

    The trainable ones join its float tensors, and the others join those that get no gradient.
    """

    def __init__(
        self,
        variables: Iterable[keras.Variable],
        floats: Tensors,
        others: Tensors,
        *,
        copies: bool = False,
    ) -> None:
        """Appends the variables' values to the two lists.

        With `copies`, small non-trainable values are copied, since an eager layer may change them
        in place.
        """
        self.outer = dict(scope_mapping() or {})
        self._places: dict[int, tuple[bool, int]] = {}
        for key, variable in {id(variable): variable for variable in variables}.items():
            group = floats if variable.trainable else others
            self._places[key] = variable.trainable, len(group)
            value = backend.read_for_gradient(variable)
            is_copied = copies and not variable.trainable and _is_small(variable)
            group.append(keras.ops.copy(value) if is_copied and trainer.is_eager else value)

    def scope(self, floats: Tensors, others: Tensors, before: dict[int, Tensor]) -> RecordingScope:
        """Returns a scope in which the variables have the values from those lists or `before`."""
        own = {key: (floats if trains else others)[n] for key, (trains, n) in self._places.items()}
        return RecordingScope(self.outer | own | before)


def is_wanted() -> bool:
    return trainer.may_take_gradients() and not running.WATCHING_LAYERS.get()


@trainer.as_written
def call_layer(
    proceed: Callable[..., Any], layer: keras.Layer, /, *args: Any, **kwargs: Any
) -> Any:
    if not is_wanted():
        return proceed(layer, *args, **kwargs)
    return call(lambda given: proceed(layer, *given[0], **given[1]), (args, kwargs), [layer])


def in_place_of_remat(
    proceed: Callable[..., Any], layer: keras.Layer, own: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Recomputes a layer for Keras's `RematScope`, whose own second run would lose the policy."""
    # The scope's mode does not select this layer.
    if proceed(layer, own, *args, **kwargs) is own:
        return own
    return functools.partial(call_layer, lambda _, /, *args, **kwargs: own(*args, **kwargs), layer)


def without_remat(_proceed: Any, _operation: Any, own: Any, /, *_: Any, **__: Any) -> Any:
    return own


def call(function: Callable[[Any], Any], arguments: Any, operations: Sequence[Any]) -> Any:
    """Returns `function(arguments)`, and has the function run again in the backward pass.

    The function calls the given layers or operations. It is run plainly, and only once, in these
    cases:

    - A layer is not built yet, or the arguments are symbolic.
    - It includes an output layer that `chunk_loss` is holding back.
    - Two runs give different results, since it uses a random generator that cannot be restored.
    - It assigns a trainable weight, or leaves a traced tensor in Python state.

    The user is told about the last two cases, and they are remembered.
    """
    layers = with_descendants(operations)
    waiting = (x for x in layers if not (x.built or record_of(x).is_never_built))
    unbuilt = [layer for layer in waiting if has_own(layer, "build")]
    scoring = running.SCORING.get()
    is_head = (record_of(x).is_chunked_head for x in (*layers, *operations))
    has_head = scoring and scoring.is_calling and any(is_head)
    if (
        unbuilt
        or has_head
        or record_of(operations[0]).is_left_out
        or any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(arguments))
    ):
        result = function(arguments)
        for layer in unbuilt:
            note(layer, is_never_built=not layer.built)
        return result

    floats: Tensors = []
    others: Tensors = []
    given = Layout(arguments, floats, others)
    python = PythonState(layers, given.skeleton)
    outside = [
        v
        for v in python.found
        if isinstance(v, keras.Variable) and not v.trainable and _is_small(v)
    ]
    variables = [*(w for layer in layers for w in own_weights(layer)), *outside]
    weights = Weights(variables, floats, others, copies=not all(map(is_keras_class, layers)))
    surroundings = Surroundings()
    # These are the values that the first run has overwritten, which the second must read.
    before: dict[int, Tensor] = {}
    # This is what the latest run has shown. It is empty until the first run has ended.
    latest: dict[str, Any] = {}

    def pure(floats: Tensors, others: Tensors) -> Results:
        with (
            surroundings.entered() if latest else contextlib.nullcontext(),
            python.as_before() if latest else contextlib.nullcontext(),
            weights.scope(floats, others, before) as scope,
        ):
            outputs = function(given.assemble(floats, others))
        results: Tensors = []
        extras = [scope.state_mapping[key] for key in scope.written]
        layout = Layout((outputs, scope.losses), results, extras)
        latest.update(layout=layout, owners=scope.take_losses(layers), written=scope.written)
        return results, extras

    def start_again() -> None:
        python.put_back()
        trainer.set_generator_states(draws)
        latest.clear()

    def outcome() -> list[Any]:
        with inspector.keeping(native):
            found = trainer.outcome_of(lambda: pure(floats, others))
        python.take_changes()
        start_again()
        return found

    draws = trainer.generator_states()
    obstacle = ""
    if python.has_foreign_code and not record_of(operations[0]).repeats:
        native = [
            v for x in python.found for v in backend.state_in(x) or [x] if backend.is_variable(v)
        ]
        native = [v for v in native if not isinstance(v, keras.Variable)]
        # A trial raises during a forecast, in which tensors have no values.
        with catching() as trial:
            if not _are_alike([outcome() for _ in range(_TRIALS)]):
                obstacle = "differs from run to run"
            note(operations[0], repeats=not obstacle)
        if trial.error:
            python.take_changes()
            start_again()
    if not obstacle:
        results, extras = trainer.recomputed(pure, floats, others, layers)
        left = python.take_changes()
        if any(variable.trainable for variable in latest["written"].values()):
            obstacle = "assigns a trainable weight"
        elif any(map(inspector.is_dense, left)) and not trainer.is_eager:
            # An eager tensor stays usable, but one from the inner trace would not be.
            obstacle = "leaves a tensor in an attribute or an object"
    if obstacle:
        start_again()
        note(operations[0], is_left_out=True)
        if not running.RECOMPUTING_UNASKED.get():
            kind = type(next(iter(layers), operations[0])).__name__
            _say_once(kind, obstacle, len(operations) > 1)
        return function(arguments)
    outputs, losses = latest["layout"].assemble(results, extras)
    for (key, variable), value in zip(latest["written"].items(), extras, strict=False):
        before[key] = weights.outer[key] if key in weights.outer else backend.snapshot(variable)
        variable.assign(value)
    for owner, loss in zip(latest["owners"], losses, strict=True):
        (owner or layers[0]).add_loss(loss)
    return outputs


def _is_small(variable: keras.Variable) -> bool:
    return math.prod(variable.shape) <= _SMALL


def _are_alike(outcomes: list[list[Any]]) -> bool:
    def is_alike(a: Any, b: Any) -> bool:
        if not isinstance(a, np.ndarray):
            return a == b
        # An accelerator may sum in another order each time.
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        return a.shape == b.shape and np.allclose(a, b, 0, _ROUNDING * scale, equal_nan=True)

    first, *others = outcomes
    return all(len(x) == len(first) and all(map(is_alike, x, first)) for x in others)


@functools.cache
def _say_once(kind: str, obstacle: str, is_segment: bool) -> None:
    subject = f"the segment that begins with a {kind}" if is_segment else kind
    print(tables.printable(f"`recompute` leaves out {subject}, since it {obstacle}."), flush=True)
