"""Small models, data and loops that many tests share."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
from keras import ops

import kerasmp
from kerasmp._keras.variables import scope_mapping, scope_with
from kerasmp.cli.digits import load as digits  # noqa: F401

ROOT = Path(__file__).parent.parent
BACKEND = keras.backend.backend()
KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
# The ways to run `fit`. `torch.compile` takes a minute, so one test of that backend has it.
MODES = [{}, {"run_eagerly": True}] if BACKEND != "torch" else [{}]
MODES += [{"jit_compile": True}] if BACKEND == "tensorflow" else []
MODES += [{"steps_per_execution": 4}] if BACKEND != "torch" or KERAS >= (3, 16) else []
SHAPES = [(6, 4), (4,), (3, 2, 2)]
# In Keras 3.12, bare Muon raises on TensorFlow.
BLOCK_SIZE = 128 if KERAS >= (3, 14) else None  # What Keras itself gives int4.
HAS_MUON = KERAS > (3, 12)


def tensor(value, dtype="float32"):
    return ops.cast(ops.convert_to_tensor(np.array(value, "float32")), dtype)


def numpy(value):
    return np.array(
        value.numpy() if isinstance(value, keras.Variable) else ops.convert_to_numpy(value)
    )


def strict_add(a, b):
    """As TensorFlow's own `+`, which does not promote, on any backend."""
    if a.dtype != b.dtype:
        raise TypeError(f"cannot add {a.dtype} and {b.dtype}")
    return a + b


def with_a_product(x):
    """The same values. The planner gives 16 bits only to a layer that runs a product."""
    return ops.matmul(x, ops.cast(ops.eye(x.shape[-1]), x.dtype))


def dtypes_in_step(model):
    return {line.path: line.compute_dtype for line in kerasmp.summary(model).lines}


def in_executions_of(steps):
    """The option for `compile`, where this Keras has it."""
    return {"steps_per_execution": steps if "steps_per_execution" in MODES[-1] else 1}


def make_variables(shapes=SHAPES, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    values = [rng.normal(size=shape).astype("float32") for shape in shapes]
    return [keras.Variable(tensor(v, dtype), name=f"w{i}") for i, v in enumerate(values)]


def make_gradients(steps, shapes=SHAPES, seed=1):
    rng = np.random.default_rng(seed)
    return [[tensor(rng.normal(size=s)) for s in shapes] for _ in range(steps)]


def sparse_gradient(rows, shape=(6, 4), seed=0):
    import tensorflow as tf

    entries = np.random.default_rng(seed).normal(size=(len(rows), *shape[1:])).astype("float32")
    return tf.IndexedSlices(tf.constant(entries), tf.constant(rows), tf.constant(tuple(shape)))


def times(grad, factor):
    if hasattr(grad, "dense_shape"):
        return type(grad)(grad.values * factor, grad.indices, grad.dense_shape)
    return None if grad is None else grad * factor


def feed(optimizer, grads, variables, loss=1.0):
    """One step on true gradients, scaled as backpropagation from `scale_loss` would scale them."""
    optimizer.scale_loss(ops.cast(loss, "float32"))
    scale = ops.cast(getattr(optimizer, "dynamic_scale", 1.0), "float32")
    return optimizer.apply([times(grad, scale) for grad in grads], variables)


def compiled(step, optimizer, variables):
    """`step(*tensors)` as the backend's usual compiled loop runs it. It returns nothing."""
    optimizer.build(variables)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(lambda *args: step(*args), autograph=False)
    if BACKEND == "torch":
        return step
    import jax

    state = [*variables, *optimizer.variables]

    @jax.jit
    def pure(values, *args):
        with keras.StatelessScope(list(zip(state, values, strict=True))) as scope:
            step(*args)
        return list(map(scope.get_current_value, state))

    def run(*args):
        for variable, value in zip(state, pure([v.value for v in state], *args), strict=True):
            variable.assign(value)

    return run


def with_xla(function):
    if BACKEND == "jax":
        import jax

        return jax.jit(function)
    import tensorflow as tf

    return tf.function(function, jit_compile=True, autograph=False)


def compiled_feed(optimizer, variables):
    return compiled(lambda grads: feed(optimizer, grads, variables), optimizer, variables)


def gradients_of(loss_fn, variables):
    """The gradients of `loss_fn()`, which reads the variables, in the backend's own way."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = loss_fn()
        return tape.gradient(loss, variables)
    if BACKEND == "torch":
        import torch

        return list(torch.autograd.grad(loss_fn(), [variable.value for variable in variables]))
    import jax

    def pure(values):
        own = dict(zip(map(id, variables), values, strict=True))
        with scope_with((scope_mapping() or {}) | own):
            return loss_fn()

    return jax.grad(pure)([variable.value for variable in variables])


def values(variables):
    return list(map(numpy, variables))


def saved_state(optimizer):
    """Its variables without the logger's, which are among them on JAX."""
    return [v for v in optimizer.variables if not v.name.startswith("step_log")]


def _plain(value):
    return numpy(value) if ops.is_tensor(value) or isinstance(value, keras.Variable) else value


def assert_close(actual, expected, tolerance=2e-6):
    for a, e in zip(actual, expected, strict=True):
        a, e = (np.asarray(keras.tree.map_structure(_plain, x), "float64") for x in (a, e))
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same(actual, expected):
    assert_close(actual, expected, tolerance=0)


def regression(n=64, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 4)).astype("float32")
    return x, (x @ rng.normal(size=(4, 1)) * 0.3).astype("float32")


def mlp(optimizer=None, *, norm=False, width=8, **compile_options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(width, name="hidden"),
            *([keras.layers.BatchNormalization(name="norm")] if norm else []),
            keras.layers.Activation("tanh", name="tanh"),
            keras.layers.Dense(1, name="out"),
        ]
    )
    if optimizer is not None:
        model.compile(optimizer, "mse", **compile_options)
    return model


def fit(model, x, y, *callbacks, **options):
    options = {"batch_size": 8, "shuffle": False, "verbose": 0} | options
    return model.fit(x, y, callbacks=list(callbacks), **options).history


def python(*args, cwd=ROOT, timeout=300, **env):
    inherited = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    return subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=inherited | env,
        timeout=timeout,
    )


def command(*args):
    """Runs `kerasmp` as its installed script does."""
    return python("-c", "import sys, _kerasmp_command; sys.exit(_kerasmp_command.main())", *args)


def in_two_processes(module, folder, second_dies=False, **env):
    """Runs a program with the arguments: its rank, two free loopback ports, and the folder."""
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        ports = [str(each.getsockname()[1]) for each in (first, second)]
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in range(2):
            workers.append(
                subprocess.Popen(
                    [sys.executable, "-m", module, str(rank), *ports, folder],
                    cwd=ROOT,
                    env=os.environ | {"no_proxy": "127.0.0.1"} | env,
                    stderr=stack.enter_context(open(folder / f"stderr{rank}", "w")),
                )
            )
            stack.callback(workers[-1].wait)
            stack.callback(workers[-1].kill)
        for rank, worker in list(enumerate(workers))[second_dies:]:
            assert worker.wait(400) == -9 * second_dies, (folder / f"stderr{rank}").read_text()[
                -3000:
            ]
    return [(folder / f"results{rank}.json").read_text() for rank in range(2)]


def masked_mse(true, predicted):
    """NaN stands for a missing label."""
    known = ~ops.isnan(true)
    return ops.mean(
        ops.square(ops.where(known, true, 0.0) - predicted) * ops.cast(known, "float32"), -1
    )
