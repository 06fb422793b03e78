"""A regularizer whose penalty Keras can add to the loss under any policy."""

from typing import Any, final

import keras

from kerasmp._internal import formats, validation


@final
@keras.saving.register_keras_serializable("kerasmp")
class Float32Regularizer(keras.regularizers.Regularizer):
    """Computes another regularizer's penalty in float32, on weights or on activations.

    Keras cannot add a 16-bit penalty to the float32 loss, and small penalties underflow.

    Args:
        regularizer: A Keras regularizer, its name (such as "l2") or a function.

    Raises:
        ValueError: If it is none of these.

    >>> float(Float32Regularizer(keras.regularizers.L2(1.0))(keras.ops.array([512.0], "float16")))
    262144.0
    """

    def __init__(self, regularizer: Any) -> None:
        expected = 'a Keras regularizer, its name (such as "l2") or a function'
        try:
            self.regularizer = keras.regularizers.get(regularizer)
        except ValueError as error:
            raise validation.invalid("regularizer", regularizer, expected) from error
        if self.regularizer is None:
            raise validation.invalid("regularizer", regularizer, expected)

    def __call__(self, x: Any) -> Any:
        return self.regularizer(formats.to_float32(keras.ops.convert_to_tensor(x)))

    def get_config(self) -> dict[str, Any]:
        return {"regularizer": keras.regularizers.serialize(self.regularizer)}
