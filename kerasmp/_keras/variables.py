"""Reads and changes what lies behind a Keras variable: its storage, its dtype and its scope."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kerasmp._keras import contract
from kerasmp._keras.interception import Stage, intercepting, patched

_get_global = contract.imported("keras.src.backend.common.global_state", "get_global_attribute")
_set_global = contract.imported("keras.src.backend.common.global_state", "set_global_attribute")
_global_generator = contract.imported("keras.src.random.seed_generator", "global_seed_generator")

# A variable's value passes through this method each time that it is read.
READ = "_maybe_autocast"


def storage_of(variable: Any) -> Any:
    """Returns the `tf.Variable`, the array or the parameter behind a Keras variable."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def stored_in(variable: keras.Variable, value: Any) -> contextlib.AbstractContextManager[None]:
    """Makes `value` the variable's storage for one block."""
    return patched(variable, _value=value)


def undistributed(variable: keras.Variable, value: Any) -> contextlib.AbstractContextManager[None]:
    """Makes `value` the variable's storage for one block, and keeps assignments on one device."""
    return patched(variable, _value=value, _layout=None)


def without_distribution() -> contextlib.AbstractContextManager[None]:
    return _with_global("distribution", None)


def without_autocast() -> contextlib.AbstractContextManager[None]:
    """Has variables read in the dtype that they are stored in, for one block."""
    return _with_global("autocast_scope", None)


def replace_storage(variable: keras.Variable, value: Any, dtype: str) -> Callable[[], None]:
    """Gives a variable another storage and dtype, and returns a function that undoes that."""
    before = {"_value": variable._value, "_dtype": variable._dtype}
    vars(variable).update(_value=value, _dtype=dtype)
    return lambda: vars(variable).update(before)


@contextlib.contextmanager
def read_as_float32(variable: keras.Variable, widen: Callable[[Any], Any]) -> Iterator[None]:
    """Has a variable appear as float32, with the value `widen(storage)`, for one block."""

    def read(proceed: Callable[..., Any], variable: keras.Variable, value: Any) -> Any:
        return proceed(variable, widen(value))

    with patched(variable, _dtype="float32"), intercepting(variable, Stage.WIDEN, **{READ: read}):
        yield


def watching_variable(
    variable: keras.Variable, on_read: Callable[[Any], None], on_write: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Reports each read and write of a variable, for one block.

    `on_read` gets the value that was read, after Keras has cast it.
    """

    def read(proceed: Callable[..., Any], *args: Any) -> Any:
        value = proceed(*args)
        on_read(value)
        return value

    def write(proceed: Callable[..., Any], *args: Any) -> Any:
        on_write()
        return proceed(*args)

    return intercepting(variable, Stage.WATCH, assign=write, **{READ: read})


@contextlib.contextmanager
def without_values() -> Iterator[None]:
    """Has the variables that are created inside the block skip their initializers.

    They never get a value, so they take no memory.
    """
    with (
        _with_global("uninitialized_variables", []),
        keras.StatelessScope(initialize_variables=False),
    ):
        yield


def global_seeds(generator: keras.random.SeedGenerator) -> contextlib.AbstractContextManager[None]:
    """Has unseeded calls of `keras.random` draw from `generator`, for one block."""
    return _with_global("global_seed_generator", generator)


def global_seed_state(*, create: bool) -> keras.Variable | None:
    """Returns the state of the generator behind unseeded calls of `keras.random`.

    Keras creates that generator at the first such call. Before then this returns None, unless
    `create` is set.
    """
    known = _get_global("global_seed_generator")
    return _global_generator().state if known or create else None


def global_seed() -> int | None:
    """Returns the seed that `keras.utils.set_random_seed` last got in this thread, or None."""
    return _get_global("global_random_seed")


def open_scopes() -> list[Any]:
    """Returns the owner of each open name scope, outermost first.

    An owner is a layer whose `build` or `call` is running, or None for a scope such as a loss's.
    """
    return [scope.caller for scope in _get_global("name_scope_stack") or ()]


def as_autocast(value: Any) -> Any:
    """Returns a float32 value in the dtype in which the running layer would read a variable."""
    scope = _get_global("autocast_scope")
    return value if scope is None else scope.maybe_cast(value)


def path_of(variable: Any) -> str:
    return getattr(variable, "path", variable.name)


def layout_of(variable: Any) -> dict[str, Any]:
    """Returns the keyword argument that shards a new variable like this one, if it is sharded."""
    layout = contract.once_made(variable, "_layout")
    return {} if layout is None else {"layout": layout}


def float32_twin(variable: Any, value: Any) -> keras.Variable:
    """Returns a float32 variable with that value, and with the name and path of `variable`.

    Weight decay, Muon and `MultiOptimizer` select variables by their names and paths.
    """
    value = keras.ops.cast(value, "float32")
    twin = keras.Variable(value, autocast=False, name="master", **layout_of(variable))
    twin._name = variable.name
    twin._path = path_of(variable)
    return twin


def copy_constraint(source: keras.Variable, target: keras.Variable) -> None:
    target.constraint = source.constraint


def scope_mapping() -> dict[int, Any] | None:
    """Returns the current `StatelessScope`'s values by variable id, or None outside a scope."""
    scope = _get_global("stateless_scope")
    return None if scope is None else scope.state_mapping


@contextlib.contextmanager
def scope_with(mapping: dict[int, Any] | None) -> Iterator[Any]:
    """Enters a `StatelessScope` that reads and writes `mapping`, and yields the mapping.

    If `mapping` is None, the block runs outside of any scope instead.
    """
    with keras.StatelessScope(initialize_variables=False) as scope:
        scope.state_mapping = mapping
        if mapping is None:
            _set_global("stateless_scope", None)
        yield mapping


def scoped_values(variables: Sequence[keras.Variable]) -> list[Any]:
    """Returns each variable's value without Keras's casts, ten times as fast as `value` does."""
    mapping = scope_mapping()
    if not mapping:
        return [variable._value for variable in variables]
    return [mapping.get(id(variable), variable._value) for variable in variables]


def scoped_value(variable: keras.Variable) -> Any:
    mapping = scope_mapping()
    return mapping.get(id(variable), variable._value) if mapping else variable._value


def stored_dtype(variable: keras.Variable) -> str:
    """Returns the dtype that a variable is stored in.

    Inside a layer's call, `variable.dtype` is instead the dtype that it would be cast to.
    """
    return variable._dtype


@contextlib.contextmanager
def _with_global(name: str, value: Any) -> Iterator[None]:
    """Sets one entry of Keras's state for the calling thread, for one block."""
    before = _get_global(name)
    _set_global(name, value)
    try:
        yield
    finally:
        _set_global(name, before)
