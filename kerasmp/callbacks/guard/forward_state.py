"""Finds the variables that a model's forward pass or its loss may write.

`Rollback` puts them back after a bad batch, and a backup always holds the small ones.
"""

import keras

from kerasmp._internal import reachable
from kerasmp._internal.keras_private.layers import own_parameters, own_weights
from kerasmp._internal.keras_private.optimizers import built_on, variable_key
from kerasmp._internal.stock_layers import is_keras_class
from kerasmp.backend import Variable, backend
from kerasmp.optimizers.unwrapping import inner_of


def of(model: keras.Model) -> list[Variable]:
    found: list[Variable] = []
    constant: list[Variable] = [*model.trainable_variables, *model.metrics_variables]
    # Seeds must move on, or a draw that gives NaN would come again at every step.
    for value in reachable.objects(model, closed=(keras.random.SeedGenerator, keras.Metric)):
        if backend.is_variable(value):
            found.append(value)
        elif isinstance(value, keras.optimizers.Optimizer):
            # On JAX, a second one's variables travel among the model's.
            trained = built_on(inner_of(value))
            constant += [*value.variables, *trained]
        else:
            found += backend.state_in(value)
        if isinstance(value, keras.Layer):
            constant += _never_written(value)
    known = set(map(variable_key, constant))
    distinct = {variable_key(variable): variable for variable in found}
    return [variable for key, variable in distinct.items() if key not in known]


def _never_written(layer: keras.Layer) -> list[Variable]:
    """Weights, which may be large, that only an optimizer changes."""
    is_frozen = not layer.trainable and is_keras_class(layer)
    if is_frozen or layer.quantization_mode:
        return own_weights(layer)
    return own_parameters(layer)
