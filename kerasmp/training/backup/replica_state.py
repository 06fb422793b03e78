"""The state that differs between replicas: metrics, seeds, statistics and a window's sums.

A backup's variables are those of the first process's first replica. Any other copy is stored only
if it differs from that one.
"""

from collections.abc import Mapping

import numpy as np

from kerasmp._internal import formats
from kerasmp.backend import Variable, backend
from kerasmp.training.backup import backup_file
from kerasmp.training.processes import Processes

# The values on each of one process's replicas, by the variable's key.
Copies = dict[str, list[np.ndarray]]


def differing(variables: Mapping[str, Variable], processes: Processes) -> Copies:
    """Returns this process's copies of the variables that differ from the first replica's.

    All processes must call it.
    """
    copies = {key: backend.own_copies(variable) for key, variable in variables.items()}
    if processes.is_one and all(len(each) == 1 for each in copies.values()):
        return {}
    sums = {
        key: [backup_file.checksum(copy, formats.dtype_name(copy.dtype)) for copy in each]
        for key, each in copies.items()
    }
    first = processes.gather(sums)[0]
    return {
        key: list(map(_on_host, copies[key]))
        for key in copies
        if key in first and set(sums[key]) != {first[key][0]}
    }


def _on_host(variable: Variable) -> np.ndarray:
    parts = backup_file.slices(variable, formats.dtype_name(variable.dtype))
    return np.concatenate(list(parts)).reshape(tuple(variable.shape))
