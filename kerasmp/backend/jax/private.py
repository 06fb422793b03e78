"""Holds every use of a private name of JAX, or of Keras's JAX trainer."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
from jax._src import core
from jax._src.interpreters import ad, pxla
from jax._src.nn import functions

from kerasmp._keras import contract
from kerasmp._keras.attention import function_module
from kerasmp._keras.interception import Stage, Transform, for_this_thread, intercepting
from kerasmp.backend.interfaces import inspection
from kerasmp.backend.jax import small_ops

_GROUPS = (
    "trainable_variables",
    "non_trainable_variables",
    "optimizer_variables",
    "metrics_variables",
)
# From Keras 3.16 on, an execution's batches come stacked, or else in a list of this type.
UNSTACKED: Any = (
    contract.imported("keras.src.trainers.data_adapters.data_adapter_utils", "PartialBatchList")
    if contract.has("PartialBatchList")
    else None
)


inner_programs = core.subjaxprs


def float32_draws() -> Any:
    names = "uniform", "normal", "truncated_normal"
    samplers = {name: inspection.in_float32(getattr(jax.random, name)) for name in names}
    return intercepting(jax.random, Stage.WATCH, **samplers)


def float32_sums() -> Any:
    """Has JAX sum 16-bit values in float32, as it does for the gradient of a broadcast operand."""
    widened = inspection.summing_in_float32
    return intercepting(jax.lax.reduce_sum_p, Stage.VIEW, own_thread=True, bind=widened)


def with_attention(stage: Stage, transform: Transform) -> Any:
    return intercepting(jax.nn, stage, own_thread=True, dot_product_attention=transform)


def can_use_flash_attention(query: Any, key: Any, value: Any, bias: Any) -> bool:
    """Says whether Keras's `dot_product_attention` would use a fused kernel for these operands."""
    return function_module()._can_use_flash_attention(query, key, value, bias)


def attention_softmax(function: Callable[..., Any]) -> Any:
    """Has `jax.nn.dot_product_attention` use that function as its softmax, for one block."""
    return for_this_thread(functions, softmax=function)


def current_trace() -> Any:
    return core.trace_ctx.trace


def is_tracing() -> bool:
    """Says whether ops are being recorded, as under `jit` or `scan`. A plain `grad` runs them."""
    return hasattr(_traces_of_this_function()[-1], "frame")


def is_transforming() -> bool:
    """Says whether ops are being recorded or differentiated, and not just run."""
    return not isinstance(current_trace(), core.EvalTrace)


def is_in_forward_mode() -> bool:
    """Says whether this runs under `jax.jvp`, which cannot use a hand-written backward pass."""
    return any(isinstance(trace, ad.JVPTrace) for trace in _traces_of_this_function())


def evaluating() -> Any:
    """Has ops run at once for one block, whatever is being traced around it."""
    return core.eval_context()


def is_of_this_function(tracer: jax.core.Tracer) -> bool:
    return any(tracer._trace is trace for trace in _traces_of_this_function())


def _traces_of_this_function() -> list[Any]:
    """Returns the current trace and its parents, up to the first that records or runs the ops."""
    traces = [current_trace()]
    while hasattr(traces[-1], "parent_trace") and not hasattr(traces[-1], "frame"):
        traces.append(traces[-1].parent_trace)
    return traces


def state_variables(model: keras.Model) -> list[list[keras.Variable]]:
    """Returns the variables behind the four lists of a `train_step`'s state."""
    weights = [model.trainable_variables, model.non_trainable_variables]
    return [*weights, getattr(model.optimizer, "variables", []), model.metrics_variables]


def keep_state(model: keras.Model, state: Sequence[Any]) -> None:
    """Gives `fit` the state of its last step, as if the train function had returned it."""
    # This bypasses Keras's tracking of attributes.
    vars(model)["_jax_state"] = dict(zip(_GROUPS, state, strict=True))


def give_state_back(model: keras.Model, state: Sequence[Any]) -> None:
    """Writes a step's state into the variables."""
    keep_state(model, state)
    model._jax_state_synced = False
    model.jax_state_sync()


def has_given_back(model: keras.Model) -> bool:
    """Says whether the variables hold the state at this point of a `fit`."""
    return model._jax_state_synced


def take_state(model: keras.Model) -> Any:
    """Takes the state out of the variables, as `fit` does before a step."""
    state = model._get_jax_state(**dict.fromkeys(_GROUPS, True), purge_model_variables=True)
    keep_state(model, state)
    model._jax_state_synced = False
    return state


# A watcher takes a primitive's name, its parameters, its arguments and its results.
PrimitiveWatcher = Callable[[str, dict[str, Any], Sequence[Any], Sequence[Any]], None]


def watching_primitives(watch: PrimitiveWatcher = lambda *_: None) -> Any:
    """Shows each primitive to `watch` for one block, in place of any outer block's watcher."""
    trace = current_trace()
    parent = trace.parent_trace if isinstance(trace, _WatchingTrace) else trace
    return core.set_current_trace(_WatchingTrace(parent, watch))


class _WatchingTrace(core.EvalTrace):
    """Passes each primitive on to the previous trace. `jax.grad` stacks its own trace on top."""

    def __init__(self, parent: Any, watch: PrimitiveWatcher) -> None:
        super().__init__()
        self.parent_trace = parent
        self._watch = watch
        self._sharding = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        # The precision is already in `params`. If it also stayed a global setting, every primitive
        # would be compiled a second time.
        with core.set_current_trace(self.parent_trace), jax.default_matmul_precision(None):
            is_computing = self.parent_trace is core.eval_trace
            computed = small_ops.compute(primitive, args, params) if is_computing else None
            if computed:
                # Unlike `jax.device_put`, this keeps a weak type, and takes a tenth of the time.
                devices = list(self._sharding.device_set)
                result = pxla.batched_device_put(
                    computed[0], self._sharding, [computed[1]], devices, False
                )
                result = [result] if primitive.multiple_results else result
            else:
                result = primitive.bind(*args, **params)
            outputs = result if primitive.multiple_results else [result]
            self._watch(primitive.name, params, args, outputs)
        return result

    def process_call(self, primitive: Any, function: Any, args: Any, params: Any, /) -> Any:
        with core.set_current_trace(self):
            return function.call_wrapped(*args)

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        return self.process_call(primitive, function, rest[-1], None)

    process_custom_vjp_call = process_custom_jvp_call
