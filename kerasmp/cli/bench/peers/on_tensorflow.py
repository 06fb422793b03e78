"""The benchmark on TensorFlow, with PyTorch as its peer."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, final

import keras
import numpy as np
import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from kerasmp.analysis import footprint
from kerasmp.backend.tensorflow.programs import graph_of
from kerasmp.cli.bench.peers import process
from kerasmp.cli.bench.timing import Contender
from kerasmp.cli.bench.work import SCALE, Framework, Work, ends


@final
class TensorFlow(Framework):
    peer = "PyTorch"
    small_tensors = 600
    emulated_policy = "mixed_float16"
    targets: ClassVar = {
        "step": {"stock": 0.40, "bare Adam": 0.50, "stock, XLA": 0.60, "PyTorch": 0.90},
        "many": {"stock": 0.60, "PyTorch": 1.0, "first step": 0.50},
        "distilbert": {"stock": 0.8},
        "fits": {
            "a transformer": 0.65,
            "ResNet50": 0.50,
            "MobileNetV2": 0.65,
            "a U-Net": 0.70,
            "an LSTM": 0.80,
        },
        "8bit": {"peer": 0.5},
    }
    has_xla_switch = True
    has_sparse_gradients = True
    emulates_slowly = True

    def optimizer_step(
        self, optimizer: Any, weights: list[Any], grads: list[np.ndarray], rows: Any, xla: bool
    ) -> Contender:
        # The gradients are captured, since the time to pass hundreds of arguments would hide the
        # step. TensorFlow feeds a captured tensor of this size at run time, so it folds no
        # constants.
        held = list(map(tf.constant, grads))
        loss = tf.Variable(1.0)
        indices = None if rows is None else tf.Variable(rows)

        def step() -> tf.Tensor:
            scaled_loss = optimizer.scale_loss(loss.value())
            given = list(held)
            if indices is not None:
                given = [
                    tf.IndexedSlices(held[0], indices.value(), tf.constant(tuple(weights[0].shape)))
                ]
            optimizer.apply(given, weights)
            return scaled_loss

        return Contender(_lean(step, xla), weights=lambda: ends(weights))

    def peer_step(self, work: Work, stack: contextlib.ExitStack) -> Contender | None:
        peer = process.start(stack, "torch", "GradScalerStep", work.times(SCALE), SCALE)
        return peer and peer.contender(same_weights=True)

    def start_without_products(self) -> Callable[[], float]:
        folder = tempfile.TemporaryDirectory()
        options = tf.profiler.experimental.ProfilerOptions(2, 0, 0)
        tf.profiler.experimental.start(folder.name, options)

        def stop() -> float:
            with folder:
                tf.profiler.experimental.stop()
                (path,) = Path(folder.name).rglob("*.xplane.pb")
                return _outside_products(xplane_pb2.XSpace.FromString(path.read_bytes()))

        return stop

    def idle_step(self, work: Work) -> Contender:
        variables = [tf.Variable(grad) for grad in work.grads * 3]
        given = [*(variable.handle for variable in variables), *map(tf.constant, work.grads)]

        def step() -> None:
            for tensor in given:
                tf.compat.v1.get_default_graph().capture(tensor)

        return Contender(_lean(step, False))

    def streams(self, size: int) -> list[Contender]:
        def stream(xla: bool) -> Contender:
            arrays = [tf.Variable(tf.ones(size)) for _ in range(4)]

            def step() -> None:
                arrays[0].assign_add(arrays[1], read_value=False)
                arrays[2].assign_add(arrays[3], read_value=False)

            return Contender(_lean(step, xla))

        return [stream(False), stream(True)]

    def compiled_step_bytes(self, model: keras.Model) -> int | None:
        optimizer = model.optimizer
        weights = model.trainable_variables
        optimizer.build(weights)

        def step(grads: list[tf.Tensor]) -> None:
            optimizer.scale_loss(1.0)
            optimizer.apply(grads, weights)

        grads = [tf.ones(weight.shape, weight.dtype) for weight in weights]
        compiled = graph_of(step, xla=True).experimental_get_compiler_ir(grads)
        program = hlo_pb2.HloProto.FromString(compiled("optimized_hlo_proto_serialized"))
        frozen = footprint.bytes_of(model.non_trainable_variables)
        return frozen + sum(each.size for each in program.buffer_assignment.buffer_allocations)


def _outside_products(profile: Any) -> float:
    """Returns the seconds in a profile during which some op ran, and no product did."""
    ops = []
    products = []
    for plane in profile.planes:
        # These lines are the threads that run ops and the parts of XLA's programs.
        for line in (x for x in plane.lines if x.name.startswith(("tf_Compute", "tf_XLA"))):
            for event in line.events:
                start = line.timestamp_ns * 1000 + event.offset_ps
                ops.append((start, start + event.duration_ps))
                name = plane.event_metadata[event.metadata_id].name
                if re.search(r"[^:]:\w*(Conv[23]|Depthwise|MatMul|Einsum)\w*$", name):
                    products.append(ops[-1])
    return (_covered(ops) - _covered(products)) / 1e12


def _covered(spans: list[tuple[int, int]]) -> int:
    """Returns the total time that at least one of the spans covers."""
    total = 0
    reached = 0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _lean(step: Callable[[], Any], xla: bool) -> Callable[[], Any]:
    """Traces at the first call, and then skips `tf.function`'s search for the right trace.

    That search takes microseconds for each variable, whichever optimizer is inside.
    """
    traced = functools.cache(graph_of(step, xla=xla).get_concrete_function)
    return lambda: _finished(traced()())


def _finished(_result: Any) -> None:
    if _has_gpu():
        tf.test.experimental.sync_devices()


def _has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


# By default TensorFlow takes all of a GPU's memory, and leaves PyTorch none.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
FRAMEWORK = TensorFlow()
