"""A script that is cut off and run again ends with the bits of one that never had a backup."""

import errno
import itertools
import json
import os
import random
import shutil
import signal
import zipfile

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops

import kerasmp
from kerasmp.training.backup import data_position
from tests.helpers import (
    BACKEND,
    KERAS,
    ROOT,
    assert_close,
    assert_same,
    fit,
    in_executions_of,
    python,
    values,
)
from tests.programs import make_fixtures
from tests.training.resuming import Disconnect, Rows, X, Y, cut_off, small, state_of, whole_job

pytestmark = pytest.mark.filterwarnings(
    "ignore:`shuffle=True` was passed", "ignore:Your input ran out"
)
FIXTURES = ROOT / "tests" / "fixtures"


def tf_data(repeats=None, hides_size=False):
    tf = pytest.importorskip("tensorflow")
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(44, seed=1)
    rows = rows.filter(lambda x, y: True) if hides_size else rows
    return (rows.repeat(repeats) if repeats else rows).batch(8).prefetch(2)


def loader(own_generator=False):
    torch = pytest.importorskip("torch")
    if BACKEND != "torch":
        torch.manual_seed(0)
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    generator = torch.Generator().manual_seed(1) if own_generator else None
    return torch.utils.data.DataLoader(rows, 8, shuffle=True, generator=generator)


def endless():
    draws = np.random.default_rng(0)
    while True:
        yield X[rows := draws.integers(44, size=8)], Y[rows]


DATA = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 8, "validation_split": 0.1},
    "PyDataset": lambda: {"x": Rows(X, Y)},
    "generator": lambda: {"x": endless(), "steps_per_epoch": 6},
}
if BACKEND == "tensorflow":
    DATA["tf.data"] = lambda: {"x": tf_data()}
    DATA["tf.data of unknown size"] = lambda: {"x": tf_data(hides_size=True)}
    DATA["endless tf.data"] = lambda: {"x": tf_data(-1), "steps_per_epoch": 5}
else:
    DATA["DataLoader"] = lambda: {"x": loader()}
    DATA["DataLoader with a generator"] = lambda: {"x": loader(own_generator=True)}


@pytest.mark.parametrize("reads_past_epochs", [True, False])
@pytest.mark.parametrize("save_freq", [1, 4, "epoch"])
@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("data", DATA)
def test_any_data_goes_on_at_the_very_batch(
    data, steps, save_freq, reads_past_epochs, tmp_path, monkeypatch
):
    monkeypatch.setattr(data_position, "SECONDS_OF_READING", 60 * reads_past_epochs)

    def script(watch, every=save_freq):
        model = small(**in_executions_of(steps))
        backup = [kerasmp.BackupAndRestore(tmp_path / "b", every)] if every else []
        history = model.fit(**DATA[data](), epochs=4, verbose=0, callbacks=[*backup, watch])
        return state_of(model), history.history, watch.places

    # Before 3.16, Keras shuffles arrays on TensorFlow in a way that kerasmp has to replace.
    is_replaced = data == "arrays" and BACKEND == "tensorflow" and KERAS < (3, 16)
    state, history, places = script(Disconnect(), save_freq if is_replaced else None)
    stop = [epoch for epoch, _ in places].index(2) + 1
    resumed, late, rest = cut_off(script, stop)
    assert_same(resumed, state)
    assert late == {name: column[-len(late["loss"]) :] for name, column in history.items()}
    assert rest == places[-len(rest) :]
    assert len(places) - len(rest) > stop - {1: 1, 4: 4, "epoch": 2}[save_freq]
    assert not (tmp_path / "b").exists()


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("in_chunks", [False, True])
def test_if_the_last_batch_was_saved_the_end_of_the_data_moves_the_seeds_alike(in_chunks, tmp_path):
    def script(watch, every=6):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), layers.Dropout(0.3), layers.Dense(16)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(kerasmp.wrap("adam"), loss)
        model = kerasmp.chunk_loss(model, 4) if in_chunks else model
        data = tf_data(hides_size=True).map(lambda x, y: (x, ops.argmax(x, 1)))
        backup = [kerasmp.BackupAndRestore(tmp_path, every)] if every else []
        model.fit(data, epochs=2, verbose=0, callbacks=[*backup, watch])
        return state_of(model)

    assert_same(cut_off(script, 8), script(Disconnect(), None))


@pytest.mark.parametrize("logs", [False, True])
def test_an_epoch_whose_last_batch_was_saved_still_has_its_logs(logs, tmp_path):
    def die(logs):
        raise ConnectionError

    def script(*others):
        backup = kerasmp.BackupAndRestore(tmp_path, 1)
        others = [*others, *[kerasmp.LossScaleLogger()] * logs]
        return fit(small(), X, Y, backup, *others, epochs=2, validation_data=(X, Y))

    with pytest.raises(ConnectionError):
        validation = callbacks.Callback()
        validation.on_test_begin = die
        script(validation)
    assert script() == script()


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_whole_job_that_is_cut_off_around_its_cure_ends_with_the_same_bits(tmp_path):
    # The batches that overflow from step 11 on wait for the guard's next look.
    resumed = cut_off(lambda watch: whole_job(tmp_path, watch, epochs=3), 16, 8)
    assert_same(resumed, whole_job(None, epochs=3))


@pytest.mark.process
@pytest.mark.slow_on("tensorflow", "jax", "torch")
def test_a_process_that_is_killed_at_20_random_moments_ends_with_the_same_bits(tmp_path):
    for seed in [*range(1, 21), 0]:
        done = python("-m", "tests.programs.backed_up", tmp_path, seed)
        assert done.returncode == (-signal.SIGKILL if seed else 0), done.stderr
    (tmp_path / "whole").mkdir()
    assert python("-m", "tests.programs.backed_up", tmp_path / "whole", 0).returncode == 0
    resumed, whole = (np.load(path / "resumed.npz") for path in (tmp_path, tmp_path / "whole"))
    assert_same(resumed.values(), whole.values())


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize("save_freq", [4, "epoch"])
def test_other_callbacks_go_on_counting_wherever_they_stand(save_freq, tmp_path):
    losses = [3.0, 1.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0]

    def script(watch, folder="b"):
        model = small(keras.optimizers.Adam(0.01, use_ema=True))
        stack = [
            callbacks.LambdaCallback(on_epoch_end=lambda n, logs: logs.update(score=losses[n])),
            callbacks.SwapEMAWeights(swap_on_epoch=True),
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            *([kerasmp.BackupAndRestore(tmp_path / "backup", save_freq)] if folder == "b" else []),
            stopper := callbacks.EarlyStopping(
                "score", 0, 4, mode="min", restore_best_weights=True
            ),
            callbacks.ReduceLROnPlateau("score", 0.5, 2, mode="min", cooldown=1),
            callbacks.ModelCheckpoint(
                tmp_path / folder / "{epoch}.weights.h5", "score", 0, True, True, "min"
            ),
        ]
        rates = fit(model, X, Y, *stack, watch, epochs=8)["learning_rate"]
        return [*state_of(model), rates[-1], stopper.stopped_epoch]

    assert_same(cut_off(script, 21), whole := script(Disconnect(), "a"))
    assert whole[-1] == 5
    assert sorted(os.listdir(tmp_path / "b")) == ["1.weights.h5", "2.weights.h5"]


@pytest.mark.slow_on("tensorflow")
def test_a_run_that_a_callback_stopped_in_an_epoch_goes_on_there(tmp_path):
    def script(*others):
        backup = kerasmp.BackupAndRestore(tmp_path, delete_checkpoint=not others)
        limit = callbacks.LambdaCallback(
            on_train_batch_end=lambda n, logs: setattr(model, "stop_training", n in others)
        )
        return fit(model := small(), X, Y, backup, limit, epochs=2), state_of(model)

    script(2)
    (history, state), whole = script(), script()
    assert history == whole[0]
    assert_same(state, whole[1])


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_run_that_has_stopped_early_does_not_train_again(tmp_path):
    def script():
        backup = kerasmp.BackupAndRestore(tmp_path, 100, delete_checkpoint=False)
        stopper = callbacks.EarlyStopping("loss", 100, restore_best_weights=True)
        return len(fit(model := small(), X, Y, backup, stopper, epochs=5)), values(model.weights)

    first, again = script(), script()
    assert (first[0], again[0]) == (2, 0)
    assert_same(again[1], first[1])


@pytest.mark.slow_on("tensorflow", "jax")
def test_an_unseeded_script_gets_the_order_that_it_had(tmp_path):
    class Noting(Rows):
        def on_epoch_begin(self):
            orders.append(self.order.tolist())

    def script(watch):
        model = small(seed=watch.before or 5)
        fit(model, Noting(X, Y), None, kerasmp.BackupAndRestore(tmp_path, 1), watch, epochs=3)

    with pytest.raises(ConnectionError):
        orders = []
        script(Disconnect(25))
    first, orders = orders, []
    script(Disconnect())
    assert orders == first
    assert len(set(map(tuple, first[-3:]))) == 3


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize("save_freq", [1, "epoch"])
def test_an_order_that_cannot_be_repeated_is_said(save_freq, tmp_path):
    def script(watch):
        rows = np.random.default_rng(watch.before or 0).permutation(44)
        backup = kerasmp.BackupAndRestore(tmp_path, save_freq)
        fit(model := small(), X[rows], Y[rows], backup, watch, epochs=2)
        return int(model.optimizer.iterations.numpy())

    with pytest.warns(UserWarning, match="order of the data cannot be repeated"):
        assert cut_off(script, 8) == 12


class Averaging(keras.Model):
    """Its call writes a frozen layer and an RNN's state, and draws without a seed where it can."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = layers.SimpleRNN(4, stateful=True), layers.Dense(1)
        self.cell.build((4, 1, 4))
        self.average = layers.Dense(2000, trainable=False)
        self.average.build((4, 4))

    def call(self, x, training=False):
        x = x + keras.random.normal((4, 4)) if training and BACKEND == "torch" else x
        x = x if BACKEND == "jax" else self.cell(x[:, None])
        if training:
            self.average.kernel.assign(self.average.kernel * 0.99)
        return self.head(x) + ops.mean(self.average(x))


@pytest.mark.filterwarnings("ignore:`build.*was called on layer")
def test_all_that_a_step_writes_comes_back_in_a_model_that_is_not_built_yet(tmp_path):
    def script(watch):
        keras.utils.set_random_seed(0)
        (model := Averaging()).compile(kerasmp.wrap("adam"), "mse", metrics=["mae"])
        history = fit(model, X, Y, kerasmp.BackupAndRestore(tmp_path, 2), watch, batch_size=4)
        return [*state_of(model), history["mae"]]

    assert_same(cut_off(script, 5), script(Disconnect()))


def tuned(seed=0, rank=32, policy="mixed_bfloat16", optimizer="adam", **options):
    keras.utils.set_random_seed(seed)
    with kerasmp.Policy(policy).scope():
        stack = [layers.Dense(1024, trainable=False), layers.Dense(1024, use_bias=False)]
        model = keras.Sequential([keras.Input((4,)), *stack, layers.Dropout(0.1), layers.Dense(1)])
        stack[1].enable_lora(rank)
        model.compile(kerasmp.wrap(optimizer, **options), "mse")
    return model


def backed_up(folder, model=None, *others, epochs=1, **options):
    backup = kerasmp.BackupAndRestore(folder, delete_checkpoint=False, **options)
    return fit(model or small(), X[:16], Y[:16], backup, *others, epochs=epochs, shuffle=True)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_lora_backup_has_only_what_trains_and_is_refused_by_any_other_run(tmp_path):
    backed_up(tmp_path, model := tuned())
    files = contents(tmp_path)
    trained = 3 * sum(weight.numpy().nbytes for weight in model.trainable_weights)
    assert trained < len(files["a.backup"]) < 1.05 * trained
    others = {
        "the frozen weights .*kernel.* have other values": tuned(seed=1),
        r"lora_kernel_a is a trainable \(1024, 4\) in Dense here": tuned(rank=4),
        "it has 7 weights, and this model 4": small(),
        "its policy is mixed_bfloat16, and not float32": tuned(policy="float32"),
        "its optimizer is Adam with a StaticScaler, not Lamb": tuned(optimizer="lamb"),
        "its optimizer has other options": tuned(optimizer=keras.optimizers.Adam(use_ema=True)),
    }
    for cause, other in others.items():
        before = values(other.variables)
        with pytest.raises(ValueError, match=f"is of another run: .*{cause}"):
            backed_up(tmp_path, other, epochs=2)
        assert_same(other.variables, before)
        assert (int(other.optimizer.scaler.steps), contents(tmp_path)) == (0, files)


@pytest.mark.slow_on("tensorflow", "jax")
def test_no_damage_goes_unnoticed_and_a_damaged_backup_is_left_alone(tmp_path):
    backed_up(tmp_path, model := small())
    (tmp_path / "b.backup").touch()
    good, before = (path := tmp_path / "a.backup").read_bytes(), state_of(model)
    draws, refused = random.Random(0), 0
    flipped = [bytearray(good) for _ in range(40)]
    for data in flipped:
        data[draws.randrange(len(good))] ^= 1 << draws.randrange(8)
    for data in [good[: len(good) // 2], bytes(len(good)), *map(bytes, flipped)]:
        path.write_bytes(data)
        try:
            backed_up(tmp_path, model)  # A file's date, say, does no harm.
        except ValueError as error:
            refused += "a.backup is damaged" in str(error)
        assert contents(tmp_path) == {"a.backup": data, "b.backup": b""}
        assert_same(state_of(model), before)
    assert refused > 30


@pytest.mark.slow_on("tensorflow", "jax")
def test_the_slot_before_stands_in_for_a_damaged_missing_or_unfinished_one(tmp_path):
    whole = backed_up(tmp_path / "whole", epochs=3)["loss"]
    backed_up(folder := tmp_path / "b", epochs=2)
    before = contents(folder)["a.backup"]
    (folder / "b.backup").write_bytes(b"PK")
    with pytest.warns(UserWarning, match="b.backup is damaged.*resumes from a.backup"):
        assert backed_up(folder, epochs=2)["loss"] == whole[1:2]
    assert contents(folder)["a.backup"] == before
    (folder / "b.backup").write_bytes(b"writing\n" + before[8:999])
    assert backed_up(folder, epochs=2)["loss"] == whole[1:2]
    (folder / "b.backup").unlink()
    assert backed_up(folder, epochs=3)["loss"] == whole[1:]


@pytest.mark.slow_on("tensorflow", "jax")
def test_two_slots_are_written_in_turn_and_nothing_is_deleted_or_renamed(tmp_path):
    folder, seen, links = tmp_path / "b", [], [tmp_path / name for name in ("a.backup", "b.backup")]
    backed_up(folder, epochs=2)
    for link in links:  # Another name for the same file, which a new file would not have.
        link.hardlink_to(folder / link.name)
    look = callbacks.LambdaCallback(on_epoch_begin=lambda *_, **__: seen.append(contents(folder)))
    backed_up(folder, None, look, epochs=6)
    changed = [[n for n in new if new[n] != old[n]] for old, new in itertools.pairwise(seen)]
    assert changed == [["a.backup"], ["b.backup"], ["a.backup"]]
    assert contents(folder) == {link.name: link.read_bytes() for link in links}


def test_an_empty_file_of_the_released_format_is_damaged_and_not_unfinished(tmp_path):
    (tmp_path / "latest.backup").touch()
    with pytest.raises(ValueError, match=r"latest\.backup is damaged"):
        backed_up(tmp_path)


@pytest.mark.slow_on("tensorflow", "jax")
def test_one_line_says_whether_a_run_resumes_or_starts_afresh(tmp_path, capsys):
    (tmp_path / "a.backup").write_bytes(b"writing\nPK")  # The very first was cut off.
    for epochs, verbose, words in (1, 2, ["Starting"]), (2, 2, ["Resuming"]), (3, 0, []):
        backup = kerasmp.BackupAndRestore(tmp_path, delete_checkpoint=False)
        small().fit(X, Y, epochs=epochs, verbose=verbose, callbacks=[backup])
        lines = capsys.readouterr().out.splitlines()
        assert [line.split()[0] for line in lines if str(tmp_path) in line] == words


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_run_goes_on_from_its_new_slot_and_not_from_a_released_file_beside_it(tmp_path):
    whole = backed_up(tmp_path / "whole", epochs=4)["loss"]
    backed_up(tmp_path)
    with (
        zipfile.ZipFile(tmp_path / "a.backup") as new,
        zipfile.ZipFile(tmp_path / "latest.backup", "w") as old,
    ):
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b'"number": 1, ', b""))
    (tmp_path / "a.backup").unlink()
    assert (
        backed_up(tmp_path, epochs=2)["loss"] + backed_up(tmp_path, epochs=4)["loss"] == whole[1:]
    )


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize("trouble", ["No space left", "kernel has NaN"])
def test_a_full_disk_or_a_spoilt_weight_leaves_the_last_good_backup(trouble, tmp_path, monkeypatch):
    def spoil(epoch, logs):
        if epoch == 1 and "NaN" in trouble:
            model.weights[0].assign(model.weights[0] * np.nan)
        elif epoch == 1:
            monkeypatch.setattr(zipfile._ZipWriteFile, "write", full)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = small()
    backup = kerasmp.BackupAndRestore(tmp_path, delete_checkpoint=False)
    with pytest.warns(UserWarning, match=f"No backup was written .* epoch 2: .*{trouble}"):
        fit(model, X, Y, callbacks.LambdaCallback(on_epoch_end=spoil), backup, epochs=2)
    monkeypatch.undo()
    assert fit(small(), X, Y, backup, epochs=2)["loss"] == fit(small(), X, Y, epochs=2)["loss"][1:]


@pytest.mark.slow_on("tensorflow", "jax")
def test_the_end_deletes_only_the_backup_and_the_next_fit_starts_at_its_own_epoch(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    backed_up(tmp_path)
    model, backup = small(), kerasmp.BackupAndRestore(tmp_path)
    for epochs in (1, 2):
        assert len(fit(model, X[:16], Y[:16], backup, epochs=2, shuffle=True)["loss"]) == epochs
    assert contents(tmp_path) == {"notes.txt": b"mine"}


def test_a_backup_of_the_released_format_opens_whole(tmp_path):
    shutil.copy(FIXTURES / "v1_backup.backup", tmp_path / "latest.backup")
    model, logger = make_fixtures.portable(), kerasmp.LossScaleLogger()
    with pytest.raises(ConnectionError):
        make_fixtures.fit_backed_up(model, tmp_path, logger, Disconnect(0))
    expected = json.loads((FIXTURES / "v1_backup.json").read_text())
    assert make_fixtures.fingerprint(model) == pytest.approx(expected, rel=1e-12)
    assert logger.history["step"].tolist() == list(range(5))


@pytest.mark.parametrize(
    "arguments",
    [("",), (None,), ("gs://bucket/run",), ("b", 0), ("b", "epochs"), ("b", 2.5), ("b", 1, "yes")],
)
def test_a_bad_argument_is_refused(arguments):
    with pytest.raises(ValueError, match=r"must be .* Received: "):
        kerasmp.BackupAndRestore(*arguments)


def test_what_it_cannot_serve_is_refused_before_any_step(tmp_path):
    (tmp_path / "latest.weights.h5").touch()
    model = small()
    with pytest.raises(ValueError, match="Finish that run with Keras's callback"):
        backed_up(tmp_path, model)
    with pytest.raises(OSError, match=r"Cannot write backups: .*latest.weights.h5"):
        backed_up(tmp_path / "latest.weights.h5" / "b", model)
    with pytest.raises(ValueError, match="one backup only"):
        backed_up(tmp_path / "a", model, callbacks.BackupAndRestore(str(tmp_path / "b")))
    assert int(model.optimizer.scaler.steps) == 0
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"needs an optimizer from `kerasmp.wrap`"):
        backed_up(tmp_path / "a", model)


def test_a_released_backup_resumes_in_mid_epoch_with_its_cure_and_its_waiting_batch(tmp_path):
    stem = FIXTURES / "v1_mid_epoch"
    shutil.copy(stem.with_suffix(".backup"), tmp_path / "latest.backup")
    expected = json.loads(stem.with_suffix(".json").read_text())
    found = make_fixtures.fit_in_mid_epoch(tmp_path, watch := Disconnect())
    assert (watch.places[0], found["incidents"]) == ((1, 4), expected["incidents"])
    assert_close([found["loss"], found["steps"]], [expected["loss"], expected["steps"]], 5e-3)


@pytest.mark.backends("tensorflow", "torch")  # On JAX, Keras cannot freeze a layer during `fit`.
@pytest.mark.parametrize("retraces", [False, True])
@pytest.mark.parametrize("once", [False, True])
def test_a_run_in_which_a_callback_froze_a_layer_ends_with_the_same_bits(once, retraces, tmp_path):
    class Freeze(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1 or (epoch > 1 and not once):
                self.model.layers[1].trainable = False
                self.model.make_train_function(force=retraces)

    def script(watch):
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(4), layers.BatchNormalization(), layers.Dense(1)]
        model = keras.Sequential([keras.Input(X.shape[1:]), *stack])
        model.compile(kerasmp.wrap("adam"), "mse")
        fit(model, X[:40], Y[:40], Freeze(), kerasmp.BackupAndRestore(tmp_path), watch, epochs=3)
        return model.get_weights()

    assert_same(cut_off(script, 12), script(Disconnect()))


class Draws(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, _):
        return X[rows := np.random.randint(44, size=8)], Y[rows]


@pytest.mark.slow_on("tensorflow")
@pytest.mark.parametrize("save_freq", [3, "epoch"])
@pytest.mark.parametrize("every", [1, 2])
# TensorFlow reads a generator ahead in a thread, so that no two runs are alike even without a cut.
@pytest.mark.parametrize("kind", ["PyDataset", *["generator"] * (BACKEND != "tensorflow")])
def test_training_and_validation_data_may_share_numpys_generator(kind, every, save_freq, tmp_path):
    def script(watch):
        model, backup = small(), kerasmp.BackupAndRestore(tmp_path, save_freq)
        data = [
            Draws() if kind == "PyDataset" else map(Draws().__getitem__, range(999)) for _ in "ab"
        ]
        data = data if kind == "PyDataset" else [(batch for batch in each) for each in data]
        options = {"steps_per_epoch": 4, "validation_steps": 3} if kind == "generator" else {}
        options |= {"validation_data": data[1], "validation_freq": every, "batch_size": None}
        logs = fit(model, data[0], None, backup, watch, epochs=6, **options)
        return [logs["val_loss"][-1], *state_of(model)]

    assert_same(cut_off(script, 11), script(Disconnect()))


@pytest.mark.parametrize("rows", [32, 42])
@pytest.mark.parametrize("kind", ["arrays", *["hidden"] * (BACKEND == "tensorflow")])
def test_data_of_another_size_is_pointed_out(kind, rows, tmp_path):
    def script(rows, *watch):
        data = {"x": X[:rows], "y": Y[:rows]}
        if kind == "hidden":
            each = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(
                (*data.values(),)
            )
            data = {"x": each.filter(lambda *_: True).batch(8), "y": None, "batch_size": None}
        fit(
            small(),
            data.pop("x"),
            data.pop("y"),
            kerasmp.BackupAndRestore(tmp_path),
            *watch,
            epochs=2,
            **data,
        )

    with pytest.raises(ConnectionError):
        script(40, Disconnect(8))
    with pytest.warns(UserWarning, match="another size"):
        script(rows)


@pytest.mark.parametrize("seeds", [(0, 1), (0, 0)])
def test_the_first_of_two_fits_refuses_the_backup_of_the_second(tmp_path, seeds):
    def fold(number, folder, *others):
        model, backup = small(seed=seeds[number]), kerasmp.BackupAndRestore(tmp_path / folder)
        fit(model, X, Y * (number + 1), backup, *others, epochs=3)
        return state_of(model)

    expected = fold(1, "alone")
    fold(0, "shared")
    with pytest.raises(ConnectionError):
        fold(1, "shared", Disconnect(8))
    with pytest.raises(ValueError, match=r"of another run.*its own `backup_dir`"):
        fold(0, "shared")
    assert_same(fold(1, "shared", rest := Disconnect()), expected)
    assert rest.places[0] == (1, 0)


def test_a_fit_on_other_data_from_other_weights_refuses_a_backup_that_was_kept(tmp_path):
    fit(small(), X, Y, kerasmp.BackupAndRestore(tmp_path, delete_checkpoint=False))
    with pytest.raises(ValueError, match="of another run"):
        fit(small(seed=1), X, -Y, kerasmp.BackupAndRestore(tmp_path))


def test_a_time_limit_in_the_middle_of_an_epoch_keeps_the_backup(tmp_path):
    def stop(batch, logs):
        model.stop_training = batch == 2

    model, limit = small(), callbacks.LambdaCallback(on_train_batch_end=stop)
    limit.async_safe = False
    fit(model, X, Y, limit, kerasmp.BackupAndRestore(tmp_path / "run"), epochs=2)
    fit(model := small(), X, Y, kerasmp.BackupAndRestore(tmp_path / "run"), rest := Disconnect())
    fit(whole := small(), X, Y)
    assert rest.places[0] == (0, 3) and not (tmp_path / "run").exists()
    assert_same(state_of(model), state_of(whole))
