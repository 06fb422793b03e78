"""Models with their own `train_step`, written once for all backends."""

import keras
from keras import layers, ops

from tests.helpers import BACKEND


def input_gradient(function, x):
    """The gradient of `sum(function(x))`, which can itself be differentiated."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)
    if BACKEND == "torch":
        import torch

        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]
    import jax

    return jax.grad(lambda x: function(x).sum())(x)


class Stepping(keras.Model):
    """Its subclasses have a `step(data)` that calls `minimize`, and no `call`."""

    def __init__(self, scales=True):
        super().__init__()
        self.scales, self.seeds, self.built = scales, keras.random.SeedGenerator(1), True

    def minimize(self, optimizer, compute_loss, weights):
        scale = optimizer.scale_loss if self.scales else lambda loss: loss
        if BACKEND == "tensorflow":
            import tensorflow as tf

            with tf.GradientTape() as tape:
                scaled = scale(loss := compute_loss())
            optimizer.apply_gradients(zip(tape.gradient(scaled, weights), weights, strict=True))
        elif BACKEND == "torch":
            self.zero_grad()
            scale(loss := compute_loss()).backward()
            optimizer.apply([weight.value.grad for weight in weights], weights)
            loss = loss.detach()
        else:
            import jax

            state = self.non_trainable_variables
            others = [(v, v.value) for v in [*self.variables, *optimizer.variables]]

            def pure(values):
                with keras.StatelessScope(others + list(zip(weights, values, strict=True))):
                    return scale(loss := compute_loss()), (loss, [v.value for v in state])

            grads, (loss, written) = jax.grad(pure, has_aux=True)([w.value for w in weights])
            for variable, value in zip(state, written, strict=True):
                variable.assign(value)
            optimizer.apply(grads, weights)
        return loss

    def train_step(self, *args):
        if BACKEND != "jax":
            return self.step(*args)
        groups = [self.trainable_variables, self.non_trainable_variables]
        groups += [self.optimizer.variables, self.metrics_variables]
        pairs = zip(sum(groups, []), sum(map(list, args[0]), []), strict=True)  # noqa: RUF017
        with keras.StatelessScope(list(pairs)):
            return self.step(args[1]), tuple([v.value for v in group] for group in groups)

    def normal(self, like):
        return keras.random.normal(ops.shape(like), seed=self.seeds)


def network(*widths, size=1.0, norm=False, name=None):
    start = keras.initializers.VarianceScaling(size**2, "fan_avg")
    stack = [
        layers.Dense(
            widths[1], "tanh" if size == 1 else None, kernel_initializer=start, name="first"
        )
    ]
    stack += [layers.BatchNormalization(), layers.Dropout(0.1)] if norm else []
    stack += [layers.Dense(widths[2], name="last")]
    return keras.Sequential([keras.Input(widths[:1]), *stack], name=name)


class VAE(Stepping):
    def __init__(self, **options):
        super().__init__(**options)
        self.encoder, self.decoder = network(4, 8, 4, norm=True), network(2, 8, 4)
        self.compile(keras.optimizers.Adam(0.02))

    def step(self, x):
        def loss():
            mean, log_variance = ops.split(self.encoder(x, training=True), 2, -1)
            z = mean + ops.exp(log_variance / 2) * self.normal(mean)
            divergence = ops.square(mean) + ops.exp(log_variance) - log_variance - 1
            return ops.mean(ops.square(self.decoder(z) - x)) + 0.1 * ops.mean(divergence)

        return {"own_loss": self.minimize(self.optimizer, loss, self.trainable_weights)}


class WGAN(Stepping):
    """With a gradient penalty. The critic's score is multiplied by `gain` after its last layer."""

    def __init__(self, critic=None, gain=1.0, **options):
        super().__init__(**options)
        self.generator, self.critic = network(4, 8, 4), critic or network(4, 8, 1)
        self.gain, self.critics_optimizer = gain, keras.optimizers.Adam(0.02)
        self.compile(keras.optimizers.Adam(0.005))
        if BACKEND == "jax":  # Its state must travel with the model's.
            self.critics_optimizer.build(self.critic.trainable_weights)
            self.optimizer.build(self.trainable_weights)
            self.critics_state = list(self.critics_optimizer.variables)

    def step(self, real):
        def critics_loss():
            fake = ops.stop_gradient(self.generator(self.normal(real)))
            slope = input_gradient(lambda x: self.critic(x) * self.gain, (real + fake) / 2)
            penalty = ops.square(ops.sqrt(ops.sum(ops.square(slope), 1) + 1e-12) - 1)
            return ops.mean(self.critic(fake) - self.critic(real)) + 10 * ops.mean(penalty)

        def generators_loss():
            return -ops.mean(self.critic(self.generator(self.normal(real))))

        critic, generator = self.critic.trainable_weights, self.generator.trainable_weights
        return {
            "own_loss": self.minimize(self.critics_optimizer, critics_loss, critic),
            "g_loss": self.minimize(self.optimizer, generators_loss, generator),
        }


class Diffusion(Stepping):
    """It keeps an average of its network's weights in a second network."""

    def __init__(self, size=1.0, **options):
        super().__init__(**options)
        self.network, self.average = network(5, 8, 4, size=size), network(5, 8, 4)
        self.average.trainable = False
        self.compile(keras.optimizers.Adam(0.02))

    def step(self, x):
        angle = keras.random.uniform(ops.shape(x[:, :1]), 0.3, 1.5, seed=self.seeds)
        noise = self.normal(x)
        noisy = ops.concatenate([x * ops.cos(angle) + noise * ops.sin(angle), angle], 1)
        loss = self.minimize(
            self.optimizer,
            lambda: ops.mean(ops.abs(self.network(noisy, training=True) - noise)),
            self.network.trainable_weights,
        )
        for weight, average in zip(self.network.weights, self.average.weights, strict=True):
            average.assign(0.9 * average + 0.1 * weight)
        return {"own_loss": loss}
