"""All that a model's code can reach, from one walk: layers, optimizers, metrics, variables."""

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
    """Each object stands once in its list.

    Attributes:
        optimizers: Keras's, and the framework's own.
        users_own: The layers and losses of classes other than Keras's.
        seeds: The states of the seed generators.
        variables: All of them, whether or not Keras lists them; but not those inside optimizers.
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
        """The variables that belong to no metric, and are not among those others."""
        groups = *others, *(metric.variables for metric in self.metrics)
        known = {variable_key(variable) for group in groups for variable in group}
        return [variable for variable in self.variables if variable_key(variable) not in known]

    def forward_state(self) -> list[Variable]:
        """What the forward pass or the loss may write. Seeds are left out: they must move on after
        a bad batch, or a draw that gives NaN would come again at every step."""
        ours = [each for each in self.optimizers if isinstance(each, keras.optimizers.Optimizer)]
        return self.without_metrics(
            self.seeds,
            self._model.trainable_variables,
            *(each.variables for each in ours),  # On JAX, a second one's are among the model's.
            *(built_on(inner_of(each)) for each in ours),
            *map(_never_written, self.layers),
        )


def _never_written(layer: keras.Layer) -> list[Variable]:
    """Weights, which may be large, that only an optimizer changes."""
    is_frozen = not layer.trainable and is_keras_class(layer)
    if is_frozen or layer.quantization_mode:
        return own_weights(layer)
    return own_parameters(layer)
