"""What lies behind a Keras variable: its storage, its dtype, and the `StatelessScope` around it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kerasmp._keras import contract
from kerasmp._keras.interception import Stage, intercepting, patched

_get_global = contract.imported("keras.src.backend.common.global_state", "get_global_attribute")
_set_global = contract.imported("keras.src.backend.common.global_state", "set_global_attribute")
_global_generator = contract.imported("keras.src.random.seed_generator", "global_seed_generator")

READ = "_maybe_autocast"  # The method through which a variable's value passes at each read.


def storage_of(variable: Any) -> Any:
    """The framework's own object behind a variable: a `tf.Variable`, an array or a parameter."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def stored_in(variable: keras.Variable, value: Any) -> contextlib.AbstractContextManager[None]:
    """Inside, `value` is the variable's `storage`. Afterwards the former one is."""
    return patched(variable, _value=value)


def undistributed(variable: keras.Variable, value: Any) -> contextlib.AbstractContextManager[None]:
    """`stored_in`, where what is assigned meanwhile stays on one device too."""
    return patched(variable, _value=value, _layout=None)


def without_distribution() -> contextlib.AbstractContextManager[None]:
    return _with_global("distribution", None)


def without_autocast() -> contextlib.AbstractContextManager[None]:
    """Inside, variables are read in the dtype that they are stored in."""
    return _with_global("autocast_scope", None)


def replace_storage(variable: keras.Variable, value: Any, dtype: str) -> Callable[[], None]:
    """Returns a function that takes it back."""
    before = {"_value": variable._value, "_dtype": variable._dtype}
    vars(variable).update(_value=value, _dtype=dtype)
    return lambda: vars(variable).update(before)


@contextlib.contextmanager
def read_as_float32(variable: keras.Variable, widen: Callable[[Any], Any]) -> Iterator[None]:
    """Inside, layers see a float32 variable whose value is `widen(storage)`."""

    def read(proceed: Callable[..., Any], variable: keras.Variable, value: Any) -> Any:
        return proceed(variable, widen(value))

    with patched(variable, _dtype="float32"), intercepting(variable, Stage.WIDEN, **{READ: read}):
        yield


def watching_variable(
    variable: keras.Variable, on_read: Callable[[Any], None], on_write: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """`on_read` is shown each value that is read, after Keras's cast."""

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
    """Variables that are made inside, from an initializer, never get a value."""
    with (
        _with_global("uninitialized_variables", []),
        keras.StatelessScope(initialize_variables=False),
    ):
        yield


def global_seeds(generator: keras.random.SeedGenerator) -> contextlib.AbstractContextManager[None]:
    """Inside, the draws of `keras.random` that are given no seed come from `generator`."""
    return _with_global("global_seed_generator", generator)


def global_seed_state(*, create: bool) -> keras.Variable | None:
    """That of the generator behind such draws. Keras makes it at the first of them."""
    known = _get_global("global_seed_generator")
    return _global_generator().state if known or create else None


def global_seed() -> int | None:
    """That of the last `keras.utils.set_random_seed`."""
    return _get_global("global_random_seed")


def open_scopes() -> list[Any]:
    """Returns the owner of each open name scope: a layer whose `build` or `call` is running, or
    None for such things as a loss."""
    return [scope.caller for scope in _get_global("name_scope_stack") or ()]


def as_autocast(value: Any) -> Any:
    """Returns a float32 value in the dtype in which the running layer would read a variable."""
    scope = _get_global("autocast_scope")
    return value if scope is None else scope.maybe_cast(value)


def global_random_seed() -> int | None:
    """Returns the seed that `keras.utils.set_random_seed` was last given in this thread."""
    return _get_global("global_random_seed")


def path_of(variable: Any) -> str:
    return getattr(variable, "path", variable.name)


def layout_of(variable: Any) -> dict[str, Any]:
    """The keyword argument that shards a new variable as this one is, if it is."""
    layout = contract.once_made(variable, "_layout")
    return {} if layout is None else {"layout": layout}


def float32_twin(variable: Any, value: Any) -> keras.Variable:
    """It has the name and path too: weight decay, Muon and MultiOptimizer choose by them."""
    value = keras.ops.cast(value, "float32")
    twin = keras.Variable(value, autocast=False, name="master", **layout_of(variable))
    twin._name = variable.name
    twin._path = path_of(variable)
    return twin


def copy_constraint(source: keras.Variable, target: keras.Variable) -> None:
    target.constraint = source.constraint


def scope_mapping() -> dict[int, Any] | None:
    """The values of the current `StatelessScope` by their variables' ids. None outside of one."""
    scope = _get_global("stateless_scope")
    return None if scope is None else scope.state_mapping


@contextlib.contextmanager
def scope_with(mapping: dict[int, Any] | None) -> Iterator[Any]:
    """A `StatelessScope` that reads and writes `mapping`, and yields it. None leaves any scope."""
    with keras.StatelessScope(initialize_variables=False) as scope:
        scope.state_mapping = mapping
        if mapping is None:
            _set_global("stateless_scope", None)
        yield mapping


def scoped_values(variables: Sequence[keras.Variable]) -> list[Any]:
    """Each one's `value`, without its casts and in a tenth of the time."""
    mapping = scope_mapping()
    if not mapping:
        return [variable._value for variable in variables]
    return [mapping.get(id(variable), variable._value) for variable in variables]


def scoped_value(variable: keras.Variable) -> Any:
    mapping = scope_mapping()
    return mapping.get(id(variable), variable._value) if mapping else variable._value


def stored_dtype(variable: keras.Variable) -> str:
    """Inside a layer's call, `dtype` is the one that the variable would be cast to."""
    return variable._dtype


@contextlib.contextmanager
def _with_global(name: str, value: Any) -> Iterator[None]:
    """Inside, this entry of Keras's state for the calling thread has that value."""
    before = _get_global(name)
    _set_global(name, value)
    try:
        yield
    finally:
        _set_global(name, before)
