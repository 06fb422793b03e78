"""Computes regularizers in float32, so that Keras can add them to the loss under any policy."""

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
        ValueError: If `regularizer` is none of these.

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


def in_float32(regularizer: Any) -> Any:
    """Returns a proxy of the regularizer that computes in float32.

    Unlike a `Float32Regularizer`, the proxy is saved as the original. So the file opens without
    kerasmp.
    """
    if regularizer is None or type(regularizer) in (_Widening, Float32Regularizer):
        return regularizer
    return _Widening(regularizer)


@final
class _Widening:
    """Passes for the regularizer that it wraps, but casts its input to float32."""

    def __init__(self, regularizer: Any) -> None:
        vars(self).update(
            __wrapped__=regularizer, __module__=getattr(regularizer, "__module__", None)
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __call__(self, x: Any) -> Any:
        return self.__wrapped__(formats.to_float32(keras.ops.convert_to_tensor(x)))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return in_float32, (self.__wrapped__,)
