"""Implements `Replicas` for JAX's devices, and for the processes of `jax.distributed`."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, final

import jax
import numpy as np
from jax.experimental import multihost_utils

from kerasmp._keras.variables import path_of, storage_of, undistributed, without_distribution
from kerasmp.backend.jax import arrays
from kerasmp.backend.replicas import Replicas


@final
class Mesh(Replicas):
    """Treats all devices as one replica, since JAX computes on whole arrays wherever they lie."""

    @property
    def process_index(self) -> int:
        return jax.process_index()

    @property
    def is_one_process(self) -> bool:
        return jax.process_count() == 1

    def gather(self, value: Any) -> list[Any]:
        own = np.frombuffer(pickle.dumps(value), np.uint8)
        longest = int(multihost_utils.process_allgather(np.int32(own.size)).max())
        # The length is rounded up, since a program is compiled for each. Unpickling ignores the
        # padding.
        padded = np.pad(own, (0, 2 ** max(longest.bit_length(), 10) - own.size))
        return [pickle.loads(each.tobytes()) for each in multihost_utils.process_allgather(padded)]

    @contextlib.contextmanager
    def alone(self, variables: Sequence[Any]) -> Iterator[None]:
        with without_distribution(), contextlib.ExitStack() as stack:
            for variable in variables:
                value = storage_of(variable)
                if getattr(value, "is_fully_addressable", True):
                    continue
                if arrays.is_across_processes(value):
                    raise NotImplementedError(
                        f"{path_of(variable)} is sharded across processes, so none has it whole."
                    )
                stack.enter_context(undistributed(variable, value.addressable_data(0)))
            yield
