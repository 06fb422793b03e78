"""Prints the memory that XLA plans for `fit`, `evaluate` and `generate` on a T4. It needs no GPU.

docs/performance.md says how to make its environment. The arguments are parts of the jobs' names;
with none, all jobs run. KERAS_BACKEND chooses between JAX's step and TensorFlow's, and JAX's CUDA
plug-in compiles either. Each job takes a few minutes. On TensorFlow, it also needs enough host
memory for its variables.
"""

import math
import os
from collections.abc import Iterator
from typing import Any

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.update(KERASMP_ACCELERATOR_FORM="1", JAX_PLATFORMS="cpu")
os.environ.update(JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import jax
import keras
import numpy as np
from jax._src.lib import _jax, xla_client
from jax.experimental import topologies
from whole_jobs import Job, batch_of, chosen, prepared, prompt_of

from kerasmp.backend import devices
from kerasmp.backend.interfaces.devices import Accelerator

T4 = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 2**16,
    "shared_memory_per_core": 2**16,
    "core_count": 40,
    "fpus_per_core": 64,
    "clock_rate_ghz": 1.59,
    "l2_cache_size": 2**22,
    "memory_bandwidth": 320_064_000_000,
    "device_memory_size": 15_835_660_288,
    "cuda_compute_capability": "{ major: 7 minor: 5 }",
}

# There is no GPU to try kernels on, and Triton's products need a newer one than a T4.
OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
IS_JAX = keras.backend.backend() == "jax"


def leave_large_variables_blank() -> None:
    """Skips the initialization of large variables. On JAX they then take no memory."""
    own = keras.Variable._initialize_with_initializer

    def initialize(variable: keras.Variable, initializer: Any) -> None:
        if math.prod(variable.shape) < 10**6:
            own(variable, initializer)
        elif not IS_JAX:
            own(variable, keras.initializers.Zeros())
        else:
            zero = np.zeros((), variable.dtype)
            vars(variable).update(_layout=None, _value=np.broadcast_to(zero, variable.shape))

    keras.Variable._initialize_with_initializer = initialize


def t4() -> Any:
    jax.devices()
    fields = " ".join(f"{name}: {value}" for name, value in T4.items())
    cudnn = "dnn_version_info { major: 9 minor: 8 }"
    config = f'platform_name: "CUDA" gpu_device_info {{ {fields} }} {cudnn}'
    topology = topologies.get_topology_desc("t4", "cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


def plans_on_jax(model: keras.Model, batch: Any) -> Iterator[Any]:
    model._symbolic_build(data_batch=batch)
    weights = model.trainable_variables, model.non_trainable_variables
    place = jax.sharding.SingleDeviceSharding(t4())

    def generate(values: Any, prompt: Any) -> Any:
        with keras.StatelessScope(list(zip(model.variables, values, strict=True))):
            return model.generate_step(prompt, [0])

    for function, state, data, donated in [
        (
            model.train_step,
            (*weights, model.optimizer.variables, model.metrics_variables),
            batch,
            0,
        ),
        (model.test_step, (*weights, model.metrics_variables), batch, 0),
        (generate, model.variables, prompt_of(batch), ()),
    ]:
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), (state, data)
        )
        step = jax.jit(function, donate_argnums=donated).lower(*shapes)
        yield step.compile(OPTIONS).memory_analysis()


def plans_on_tensorflow(model: keras.Model, batch: Any) -> Iterator[Any]:
    import tensorflow as tf

    devices.accelerators = lambda: [Accelerator("Tesla T4", capability=(7, 5))]
    model.optimizer.build(model.trainable_variables)
    options = xla_client.CompileOptions()
    device = t4()
    options.env_option_overrides = list(OPTIONS.items())
    for function, data in [
        (model.train_step, batch),
        (model.test_step, batch),
        (lambda prompt: model.generate_step(prompt, [0]), prompt_of(batch)),
    ]:
        step = tf.function(function, jit_compile=True)
        program = step.experimental_get_compiler_ir(jax.tree.map(tf.constant, data))(
            "hlo_serialized"
        )
        yield device.client.compile(
            _jax.mlir.hlo_to_stablehlo(program), xla_client.DeviceList((device,)), options
        ).get_compiled_memory_stats()


def peak(plan: Any) -> int:
    """Returns the bytes of the arguments, the scratch space, and the results that reuse no
    argument."""
    results = plan.output_size_in_bytes - plan.alias_size_in_bytes
    return plan.argument_size_in_bytes + plan.temp_size_in_bytes + results


def report(name: str, job: Job) -> None:
    model = prepared(job)
    held = sum(math.prod(w.shape) * np.dtype(w.dtype).itemsize for w in model.weights)
    print(f"{name}, {job.shape}: weights {held / 1e9:.1f} GB", flush=True)
    plans = (plans_on_jax if IS_JAX else plans_on_tensorflow)(model, batch_of(job))
    for call, plan in zip(("fit", "evaluate", "generate"), plans, strict=True):
        print(f"  {call}: peak {peak(plan) / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    leave_large_variables_blank()
    for name, job in chosen().items():
        report(name, job)
        keras.backend.clear_session()
