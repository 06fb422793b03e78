"""The loss, the metrics and the weights are the same with and without `chunk_loss`."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, losses, metrics, ops

import kerasmp
from tests.helpers import BACKEND, MODES, assert_close, assert_same
from tests.transforms import models
from tests.transforms.models import (
    LENGTH,
    NEXT,
    TOKENS,
    VOCABULARY,
    WEIGHTS,
    WIDTH,
    assert_same_training,
    from_logits,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*was passed an input with a mask")
in_chunks = functools.partial(kerasmp.chunk_loss, rows=8)  # 35 rows leave a short last chunk.
HOT = np.eye(VOCABULARY, dtype="float32")[NEXT]


def ending_in(*tail, masks=True):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Dense(WIDTH, "tanh")(layers.Embedding(VOCABULARY, WIDTH, mask_zero=masks)(tokens))
    return keras.Model(tokens, functools.reduce(lambda x, layer: layer(x), tail, x))


def plain():
    return ending_in(layers.Dense(VOCABULARY))


def tied():
    if not hasattr(layers, "ReversibleEmbedding"):
        pytest.skip("Keras has it from 3.13 on.")
    table = layers.ReversibleEmbedding(VOCABULARY, WIDTH, logit_soft_cap=2.0)
    x = layers.Dense(WIDTH, "tanh")(table(tokens := keras.Input((None,), dtype="int32")))
    return keras.Model(tokens, {"logits": table(x, reverse=True)})


def einsum():
    return ending_in(layers.EinsumDense("abc,cd->abd", (None, VOCABULARY), bias_axes="d"))


def frozen():
    return ending_in(layers.Dense(VOCABULARY, trainable=False), lambda x: ops.tanh(x / 3) * 3)


@pytest.mark.parametrize("mode", MODES[:3] if BACKEND == "tensorflow" else [{}], ids=str)
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "float16"])
@pytest.mark.parametrize("build", [models.subclassed, tied, einsum, frozen])
def test_any_such_end_trains_as_before(build, policy, mode):
    tolerance = 2e-5 if policy == "float32" else 5e-3
    assert_same_training(build, in_chunks, policy=policy, tolerance=tolerance, **mode)


def with_a_prefix():
    """The labels are for the rows after it, as with an image's tokens."""
    prefix, head = layers.ZeroPadding1D((3, 0)), layers.Dense(VOCABULARY)
    return ending_in(prefix, head, ops.tanh, lambda x: x[:, 1:, :][:, 2:] * 2, masks=False)


def in_ops(variable=True):
    (owner := layers.Dense(VOCABULARY, use_bias=False)).build((None, WIDTH))
    matrix = owner.kernel if variable else ops.convert_to_tensor(owner.kernel.numpy())
    model = ending_in(lambda x: ops.tanh(ops.matmul(x, matrix) / 3) * 3, masks=False)
    model.owner = owner if variable else None
    return model


@pytest.mark.parametrize("build", [with_a_prefix, in_ops, lambda: in_ops(variable=False)])
def test_the_end_may_drop_rows_and_its_product_may_be_an_op(build):
    assert_same_training(build, in_chunks, kerasmp.recompute, tolerance=2e-5)


def test_the_last_token_alone_can_be_scored():
    model = ending_in(layers.Dense(VOCABULARY), lambda x: ops.tanh(x[:, -1]), masks=False)
    model.compile("sgd", from_logits())
    right = model.evaluate(TOKENS, NEXT[:, 0], verbose=0)
    assert in_chunks(model).evaluate(TOKENS, NEXT[:, 0], verbose=0) == pytest.approx(right, 1e-5)


@pytest.mark.parametrize("end", [lambda x: x[:, 1:] - x[:, :-1], lambda x: x + x[:, :1]])
def test_rows_that_are_picked_on_one_way_only_are_refused(end):
    with pytest.raises(ValueError, match="mixes rows"):
        in_chunks(ending_in(layers.Dense(VOCABULARY), end, masks=False))


class Hits(keras.Metric):
    """Counts, and knows nothing of weights."""

    def __init__(self):
        super().__init__(name="hits")
        self.count = self.add_weight((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.count.assign_add(
            ops.sum(ops.cast(ops.argmax(y_pred, -1) % 2 == y_true % 2, "float32"))
        )

    def result(self):
        return self.count + 0


class Confidence(metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        return super().update_state(ops.max(y_pred, -1), sample_weight)


def margin(y_true, y_pred):
    return ops.max(y_pred[:, :, :], -1) - ops.mean(y_pred, 2) * ops.cast(y_true, "float32") / 50


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize(
    "weights", [None, WEIGHTS, WEIGHTS[:, :1]], ids=["none", "rows", "samples"]
)
@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight"])
@pytest.mark.parametrize(
    "kind",
    [
        "ignore_class",
        "smoothing",
        "softmax",
        pytest.param("own", marks=pytest.mark.slow_on("tensorflow", "jax")),
    ],
)
def test_each_option_of_the_loss_and_each_kind_of_metric_gives_what_it_gave(
    kind, reduction, weights
):
    def run(*changes):
        loss = {
            "ignore_class": from_logits(ignore_class=0, reduction=reduction),
            "smoothing": losses.CategoricalCrossentropy(True, 0.1, reduction=reduction),
            "softmax": losses.SparseCategoricalCrossentropy(reduction=reduction),
            "own": margin,
        }[kind]
        last = lambda: [layers.Activation("softmax")] * (kind == "softmax")  # noqa: E731
        others = [] if kind == "smoothing" else [Hits(), metrics.SparseTopKCategoricalAccuracy(9)]
        data = TOKENS, HOT if kind == "smoothing" else NEXT, weights
        model, state = models.trained(
            lambda: ending_in(layers.Dense(VOCABULARY), *last()),
            *changes,
            data=data,
            loss=loss,
            metrics=others,
            weighted_metrics=["accuracy", Confidence(name="confidence")],
            optimizer=lambda: keras.optimizers.SGD(0.01),
        )
        return [*state, model.evaluate(*data[:2], 5, 0, weights), model.predict(TOKENS, verbose=0)]

    assert_close(run(in_chunks), run(), 2e-5)


def test_it_works_after_compile_with_a_stock_optimizer_and_can_be_undone():
    model = keras.Sequential([keras.Input((LENGTH,)), layers.Dense(VOCABULARY, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    x, y, config = TOKENS / 50, NEXT[:, 0], model.get_config()
    expected = model.evaluate(x, y, verbose=0)
    for rows in (5, "auto", None):
        assert_close([kerasmp.chunk_loss(model, rows).evaluate(x, y, verbose=0)], [expected])
        assert ("in chunks" in str(kerasmp.summary(model))) == bool(rows)
    assert model.get_config() == config


def test_a_16_bit_heads_gradient_is_summed_in_float32():
    def step(*changes):
        model = keras.Sequential([keras.Input((1,)), layers.Dense(2, dtype="bfloat16")])
        model.set_weights([np.zeros((1, 2)), np.zeros(2)])
        model.compile(kerasmp.wrap(keras.optimizers.SGD(1.0), guard=False), from_logits())
        for change in changes:
            change(model)
        model.train_on_batch(np.ones((512, 1)), np.zeros(512))
        return model.weights

    assert_same(step(lambda model: kerasmp.chunk_loss(model, 1)), [[[0.5, -0.5]], [0.5, -0.5]])


class OwnStep(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(y_pred)


def compiled(loss="sparse_categorical_crossentropy", **options):
    (model := plain()).compile("sgd", loss, **options)
    return model


def two_outputs():
    x = keras.Input((4,))
    return keras.Model(x, [layers.Dense(9)(x), layers.Dense(9)(x)])


def shifted(y_true, y_pred):
    return losses.sparse_categorical_crossentropy(y_true[:, 1:], y_pred[:, :-1], from_logits=True)


class Best(Hits):
    def update_state(self, y_true, y_pred, sample_weight=None):
        self.count.assign(ops.maximum(self.count, ops.max(y_pred)))


wide = functools.partial(layers.Dense, VOCABULARY)
REFUSED = {
    "has 2 outputs": two_outputs,
    "does not end in a wide": lambda: keras.Sequential([keras.Input((4, 4)), layers.Conv1D(9, 2)]),
    "mixes rows": lambda: ending_in(wide(), layers.Softmax(axis=1), masks=False),
    "mixes rows,": lambda: ending_in(wide(), layers.GlobalAveragePooling1D()),
    "is random": lambda: ending_in(wide(), layers.Dropout(0.5)),
    "keeps a state": lambda: ending_in(wide(), layers.BatchNormalization()),
    "activity regularizer": lambda: ending_in(wide(activity_regularizer="l2")),
    "its own `compute_loss`": lambda: OwnStep([keras.Input((4,)), wide()]),
    "not built": lambda: keras.Sequential([wide()]),
    "loss 'shifted' does not treat each row by itself": lambda: compiled(shifted),
    "metric 'hits' does not treat": lambda: compiled(metrics=[Best()]),
}


@pytest.mark.parametrize("why", REFUSED)
def test_a_model_that_it_cannot_serve_is_told_why_and_stays_as_it_was(why):
    model = REFUSED[why]()
    before = [set(vars(layer)) for layer in (model, *model.layers)]
    with pytest.raises(ValueError, match=f"cannot serve .*{why}"):
        kerasmp.chunk_loss(model)
    added = [set(vars(x)) - old for x, old in zip((model, *model.layers), before, strict=True)]
    assert not {"call", "train_step", "compute_loss"} & set().union(*added)


def test_a_loss_that_comes_later_and_cannot_be_split_stops_the_first_step():
    (model := kerasmp.chunk_loss(plain())).compile("sgd", shifted)
    with pytest.raises(ValueError, match=r"'shifted' does not treat.*chunk_loss\(model, None\)"):
        model.fit(TOKENS, NEXT, verbose=0)


@pytest.mark.parametrize("rows", [0, -1, 2.5, "all", True])
def test_bad_rows_are_refused(rows):
    with pytest.raises(ValueError, match="`rows` must be"):
        kerasmp.chunk_loss(plain(), rows)


def over_real_tokens(padding):
    def loss(labels, logits):
        real = ops.cast(labels != padding, "float32")
        each = ops.sparse_categorical_crossentropy(labels * real, logits, from_logits=True)
        return each * real / ops.maximum(ops.mean(real, -1, keepdims=True), 1e-6)

    return loss


@pytest.mark.parametrize("padding", [-100, VOCABULARY - 1])
@pytest.mark.parametrize("method", ["fit", "evaluate", "train_on_batch"])
@pytest.mark.parametrize("optimizer", [lambda: "sgd", lambda: kerasmp.wrap("sgd")])
def test_a_loss_that_only_the_real_labels_show_to_mix_rows_is_refused(optimizer, method, padding):
    model, labels = ending_in(layers.Dense(VOCABULARY), masks=False), NEXT.copy()
    labels[:, -2:] = padding
    model.compile(optimizer(), over_real_tokens(padding))
    before, options = in_chunks(model).get_weights(), {"verbose": 0} if "_" not in method else {}
    with pytest.raises(ValueError, match="does not treat each row by itself"):
        getattr(model, method)(TOKENS, labels, **options)
    assert_same(model.weights, before)


def test_padding_that_only_a_later_batch_has_is_found_too():
    model, labels = ending_in(layers.Dense(VOCABULARY), masks=False), NEXT.copy()
    labels[1, -2:] = -100
    model.compile("sgd", over_real_tokens(-100))
    with pytest.raises(ValueError, match="does not treat each row by itself"):
        in_chunks(model).evaluate(TOKENS, labels, batch_size=1, verbose=0)
