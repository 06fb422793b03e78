"""Looks inside a model while JAX runs or traces it, primitive by primitive."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import jax
import keras
import numpy as np
from jax import numpy as jnp

from kerasmp._internal import formats
from kerasmp._keras.data import as_sparse
from kerasmp._keras.variables import storage_of, stored_in
from kerasmp.backend.interfaces import inspection
from kerasmp.backend.interfaces.inspection import Context, OpWatcher
from kerasmp.backend.jax import arrays, devices, private

_NAMES = inspection.by_own_name(
    {
        "MatMul": "dot_general",
        "Conv2D": "conv_general_dilated",
        "Cast": "convert_element_type",
        "AddV2": "add add_any",
        "RealDiv": "div",
        "Maximum": "max",
        "Minimum": "min",
        "Sum": "reduce_sum",
        "Max": "reduce_max",
        "Sigmoid": "logistic",
        "Identity": "copy stage device_put sharding_constraint",
        "BroadcastTo": "broadcast_in_dim",
        "ConcatV2": "concatenate",
        "StridedSlice": "slice dynamic_slice",
        "SelectV2": "select_n",
    }
)
_UNOPTIMIZED = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_gpu_autotune_level": 0,
}
_POWERS = {2: "Square", -1: "Reciprocal"}


@contextlib.contextmanager
def _holding(variables: Sequence[Any], values: Sequence[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for variable, value in zip(variables, values, strict=True):
            stack.enter_context(stored_in(variable, value))
        yield


@final
class JaxInspector(inspection.Inspector):
    compiles_same_draws = True
    compiles_each_op = True

    def __init__(self) -> None:
        self._ids: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._numbers = itertools.count()

    def is_dense(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def has_values(self, tensor: Any) -> bool:
        return not isinstance(_primal(tensor), jax.core.Tracer)

    def as_tensor(self, value: Any) -> Any:
        value = as_sparse(value, "jax")
        return value if keras.ops.is_tensor(value) else jax.device_put(np.asarray(value))

    def as_numpy(self, tensor: Any) -> np.ndarray:
        return arrays.on_host(_primal(tensor))

    def is_on_cpu(self, tensor: Any) -> bool:
        return devices.current_device().platform == "cpu"

    def reduced(self, tensor: Any, function: Callable[[Any], Any]) -> np.ndarray:
        with private.evaluating():
            return arrays.on_host(function(_primal(tensor)))

    def tensor_id(self, tensor: Any) -> int:
        tensor = _primal(tensor)
        key = id(tensor)
        if key not in self._ids:
            forget = weakref.ref(tensor, lambda _: self._ids.pop(key))
            self._ids[key] = next(self._numbers), forget
        return self._ids[key][0]

    def identity(self, tensor: Any) -> Any:
        return jnp.copy(tensor)

    def with_gradient_hook(self, tensor: Any, hook: Callable[[Any], None]) -> Any:
        return _hooked(hook, tensor) if isinstance(tensor, jax.core.Tracer) else tensor

    def watching_ops(self, watch: OpWatcher) -> Context:
        def on_primitive(name: str, params: Any, args: Sequence[Any], outputs: Any) -> None:
            if name == "integer_pow":
                name = _POWERS.get(params["y"], "pow")
            op = name if name[0].isupper() else inspection.op_name(name, _NAMES)
            watch(
                op,
                list(map(_operand, args)),
                outputs,
                _multiplications(name, params, args, outputs),
            )

        return private.watching_primitives(on_primitive)

    @contextlib.contextmanager
    def op_by_op(self) -> Iterator[None]:
        with jax.disable_jit(), private.watching_primitives():
            yield

    @contextlib.contextmanager
    def keeping(self, variables: Sequence[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for variable in variables:
                stack.enter_context(stored_in(variable, storage_of(variable)))
            yield

    def drawing(self, seed: int) -> Context:
        return private.float32_draws()

    def exact_float32(self) -> Context:
        return jax.default_matmul_precision("highest")

    def trace(self, function: Callable[[Any], None], inputs: Any) -> None:
        jax.eval_shape(lambda: function(inspection.zeros(inputs)))

    def compiled(
        self, function: Callable[[Any], Any], variables: Sequence[Any], *, is_brief: bool = False
    ) -> Callable[[Any], Any]:
        def pure(values: list[Any], data: Any) -> Any:
            with _holding(variables, values):
                return function(data)

        program = jax.jit(pure, compiler_options=_UNOPTIMIZED if is_brief else None)

        return lambda data: program(list(map(storage_of, variables)), data)

    def peak_bytes(
        self, function: Callable[[Any], Any], data: Any, variables: Sequence[Any]
    ) -> int:
        def pure(values: list[Any], data: Any) -> Any:
            with _holding(variables, values):
                together, results = function(data)
            # The tensors are reduced in a way that needs all of them at once. If they were
            # returned, XLA would give them memory of their own, and not reuse that of earlier
            # tensors.
            total = sum(jnp.square(tensor.astype("float32")).sum() for tensor in together)
            return [jnp.abs(tensor.astype("float32") - total).max() for tensor in together], results

        shapes = jax.tree.map(
            lambda t: jax.ShapeDtypeStruct(t.shape, jax.dtypes.canonicalize_dtype(t.dtype)),
            ([*variables], data),
        )
        traced = jax.jit(pure).trace(*shapes)
        planned = traced.lower().compile().memory_analysis().temp_size_in_bytes
        if devices.current_device().platform == "cpu":
            # The library behind the products rearranges an operand in memory of its own.
            return planned + _largest_factor(traced.jaxpr.jaxpr)
        return planned

    def train_step(self, model: keras.Model, data: Any) -> Any:
        groups = private.state_variables(model)
        logs, state = model.train_step(tuple([v.value for v in group] for group in groups), data)
        for group, values in zip(groups, state, strict=True):
            for variable, value in zip(group, values, strict=True):
                if value is not storage_of(variable):
                    variable.assign(value)
        return logs


def _multiplications(name: str, params: Any, args: Sequence[Any], outputs: Any) -> int:
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        return outputs[0].size * math.prod(args[0].shape[axis] for axis in summed)
    if name == "conv_general_dilated":
        filters = args[1].shape[params["dimension_numbers"].rhs_spec[0]]
        # A transposed convolution spreads its input out, and the gaps need no multiplication.
        return outputs[0].size * args[1].size // filters // math.prod(params["lhs_dilation"])
    if name.startswith("dot_product_attention_fwd"):
        return 2 * args[0].size * args[1].shape[1]
    return 0


def _largest_factor(program: Any) -> int:
    """Returns the bytes of the largest operand of any matrix product in a program."""
    products = (step for step in program.eqns if step.primitive.name == "dot_general")
    own = (x.aval.size * x.aval.dtype.itemsize for step in products for x in step.invars)
    return max([0, *own, *map(_largest_factor, private.inner_programs(program))])


def _primal(tensor: Any) -> Any:
    """Returns the array behind the tracers with which `jax.grad` follows it."""
    while isinstance(tensor, jax.core.Tracer) and hasattr(tensor, "primal"):
        tensor = tensor.primal
    return tensor


def _operand(value: Any) -> Any:
    """Returns an operand for a watcher, which gets a NumPy constant as its largest magnitude."""
    if isinstance(value, jax.Array) or not formats.is_float(getattr(value, "dtype", None)):
        return value
    return float(np.abs(np.asarray(value, "float64")).max(initial=0))


def _backward(hook: Callable[[Any], None], _: None, grad: Any) -> tuple[Any]:
    hook(grad)
    return (grad,)


_hooked = jax.custom_vjp(lambda _, tensor: tensor, nondiff_argnums=(0,))
_hooked.defvjp(lambda hook, tensor: (INSPECTOR.with_gradient_hook(tensor, hook), None), _backward)

INSPECTOR: JaxInspector = JaxInspector()
