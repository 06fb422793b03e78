"""Lists the layers, optimizers, metrics and variables that a model's code can reach."""

from collections.abc import Iterable
from typing import Any, final

import keras

from kerasmp._keras import reachable
from kerasmp._keras.layers import own_parameters, own_weights
from kerasmp._keras.optimizers import built_on, variable_key
from kerasmp._keras.stock_layers import is_keras_class
from kerasmp.backend import Variable, backend, inspector
from kerasmp.optimizers.unwrapping import inner_of


@final
class Inventory:
    """Walks once through a model's objects, and sorts what it finds.

    No list has duplicates.

    Attributes:
        optimizers: Keras's optimizers, and the framework's own.
        users_own: The layers and losses whose classes are not Keras's.
        seeds: The state variables of the seed generators.
        variables: All variables, whether or not Keras lists them, except those inside optimizers.
    """

    def __init__(self, model: keras.Layer, *further: Any) -> None:
        found = list(reachable.objects(model, *further))
        self.layers = [value for value in found if isinstance(value, keras.Layer)]
        self.users_own = [
            x for x in found if isinstance(x, keras.Layer | keras.Loss) and not is_keras_class(x)
        ]
        self.metrics = [value for value in found if isinstance(value, keras.Metric)]
        self.optimizers = [
            value
            for value in found
            if isinstance(value, keras.optimizers.Optimizer) or inspector.native_gradients(value)
        ]
        self.seeds = [v.state for v in found if isinstance(v, keras.random.SeedGenerator)]
        variables = [*filter(backend.is_variable, found), *self.seeds]
        variables += [variable for value in found for variable in backend.state_in(value)]
        self.variables: list[Variable] = list({variable_key(v): v for v in variables}.values())
        self._model = model

    def without_metrics(self, *others: Iterable[Variable]) -> list[Variable]:
        """Returns the variables that belong neither to a metric nor to one of the other groups."""
        groups = *others, *(metric.variables for metric in self.metrics)
        known = {variable_key(variable) for group in groups for variable in group}
        return [variable for variable in self.variables if variable_key(variable) not in known]

    def forward_state(self) -> list[Variable]:
        """Returns the variables that the forward pass or the loss may write.

        Seeds are left out. They must move on after a bad batch, or else a random draw that gives
        NaN would be repeated at every step.
        """
        ours = [each for each in self.optimizers if isinstance(each, keras.optimizers.Optimizer)]
        return self.without_metrics(
            self.seeds,
            self._model.trainable_variables,
            # On JAX, the variables of a second optimizer are among the model's.
            *(each.variables for each in ours),
            *(built_on(inner_of(each)) for each in ours),
            *map(_never_written, self.layers),
        )


def _never_written(layer: keras.Layer) -> list[Variable]:
    """Returns the layer's weights that only an optimizer changes, which need no copy."""
    is_frozen = not layer.trainable and is_keras_class(layer)
    if is_frozen or layer.quantization_mode:
        return own_weights(layer)
    return own_parameters(layer)
