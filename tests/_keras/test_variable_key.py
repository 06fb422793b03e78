import keras

from kerasmp._keras.optimizers import variable_key
from kerasmp._keras.variables import read_as_float32


def test_a_variable_keeps_its_key_while_the_guard_widens_it():
    ours, other = (keras.Variable([1.0], dtype="float16") for _ in "ab")
    key = variable_key(ours)
    with read_as_float32(ours, lambda value: keras.ops.cast(value, "float32")):
        assert variable_key(ours) == key != variable_key(other)
