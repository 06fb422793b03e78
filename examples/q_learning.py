"""Learns the way to a goal on a grid, in a custom loop for TensorFlow.

The program never calls `compile`, so it uses `convert` to get mixed precision.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import kerasmp

keras.utils.set_random_seed(0)
SIZE = 5
MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


def network():
    hidden = [layers.Dense(64, "tanh") for _ in range(2)]
    return keras.Sequential([keras.Input((2,)), *hidden, layers.Dense(len(MOVES))])


def explore(count):
    """Makes random moves from random squares.

    Each move costs a little, and reaching the far corner is rewarded.
    """
    squares = np.random.randint(SIZE, size=(count, 2))
    actions = np.random.randint(4, size=count)
    reached = np.clip(squares + MOVES[actions], 0, SIZE - 1)
    is_done = (reached == SIZE - 1).all(1)
    rewards = np.where(is_done, 0.9, -0.1)
    parts = squares / SIZE, np.eye(4)[actions], rewards, reached / SIZE, is_done
    return [part.astype("float32") for part in parts]


model = kerasmp.convert(network(), "mixed_float16")
target = network()
optimizer = kerasmp.wrap(keras.optimizers.Adam(3e-3))


@tf.function
def learn(squares, actions, rewards, reached, is_done):
    worth = rewards + 0.9 * (1 - is_done) * ops.max(target(reached), -1)
    with tf.GradientTape() as tape:
        loss = ops.mean(ops.square(ops.sum(model(squares) * actions, -1) - worth))
        scaled = optimizer.scale_loss(loss)
    optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
    return loss


losses = []
for _ in range(4):
    target.set_weights(model.get_weights())
    losses.append(np.mean([learn(*explore(64)) for _ in range(50)]))
    print(f"loss: {losses[-1]:.4f}")
