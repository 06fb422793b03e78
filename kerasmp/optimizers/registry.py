"""Makes optimizers from their names."""

from typing import Any

import keras

from kerasmp._internal import validation
from kerasmp._keras.layers import default_name
from kerasmp.optimizers.compact_adam import CompactAdam
from kerasmp.optimizers.hybrid_adafactor import HybridAdafactor

OPTIMIZERS = (CompactAdam, HybridAdafactor)
_CLIPPED = {"bsadam": CompactAdam, "bsadafactor": HybridAdafactor}


def get_optimizer(name: str, **kwargs: Any) -> keras.optimizers.Optimizer:
    """Makes an optimizer from its name.

    Args:
        name: "compact_adam", "hybrid_adafactor", or any Keras optimizer's name. "bs_adam" and
            "bs_adafactor" are the first two with `global_clipnorm=1.0`, as in blocksparse recipes,
            unless `kwargs` choose the clipping.
        **kwargs: The arguments of its constructor.

    Returns:
        A new optimizer, not yet wrapped.

    Raises:
        ValueError: If there is none of that name.

    >>> get_optimizer("bs_adam", learning_rate=0.01).global_clipnorm
    1.0
    """
    cls = class_named(name) if isinstance(name, str) else None
    if cls is None:
        names = ["bs_adam", "bs_adafactor", *map(default_name, _classes())]
        expected = 'the name of an optimizer, such as "adam", "compact_adam" or "hybrid_adafactor"'
        raise validation.invalid("name", name, expected, names)
    if _plain(name) in _CLIPPED and all(kwargs.get(k) is None for k in ("clipnorm", "clipvalue")):
        kwargs.setdefault("global_clipnorm", 1.0)
    return cls(**kwargs)


def class_named(name: str) -> type | None:
    return ({_plain(cls.__name__): cls for cls in _classes()} | _CLIPPED).get(_plain(name))


def _classes() -> list[type]:
    base = keras.optimizers.Optimizer
    stock = [cls for cls in vars(keras.optimizers).values() if isinstance(cls, type)]
    no_rule = (base, keras.optimizers.LossScaleOptimizer)
    return [*OPTIMIZERS, *(cls for cls in stock if issubclass(cls, base) and cls not in no_rule)]


def _plain(name: str) -> str:
    return name.replace("_", "").lower()
