import json
import os
import shutil
import stat
import subprocess
import tracemalloc
import warnings

import keras
import numpy as np
import pytest
from keras import layers

import kerasmp
from kerasmp.cli import data_files
from kerasmp.cli.main import main
from tests.helpers import assert_same, command, mlp, python
from tests.plan import zoo

NAME = "<img src=x onerror=document[`title`]=1>&amp;"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loud = layers.Dense(4, kernel_initializer=keras.initializers.Identity(5e4), name=NAME)
    stack = [loud, layers.LayerNormalization(name="norm"), layers.Dense(4), layers.Dense(1)]
    broken = keras.Sequential([keras.Input((4,), name="features"), *stack])
    broken.compile("sgd", "mse")
    broken.save("a<b>&.keras")
    mlp().save("good.keras")
    np.savez("batch.npz", x=zoo.normal(8, 4), y=zoo.normal(8, 1))
    return tmp_path


def test_diagnose_then_convert_cures_a_file(folder, capsys):
    assert main(["diagnose", "a<b>&.keras", "--data", "batch.npz", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["first_nonfinite"], report["keep_float32"]) == (NAME, [NAME, "norm"])
    keep = ",".join(report["keep_float32"])
    convert = ["convert", "a<b>&.keras", "out.keras", "--policy", "mixed_float16"]
    assert main([*convert, "--keep_float32", keep]) == 0
    assert main(["diagnose", "out.keras", "--data", "batch.npz"]) == 0
    before, after = map(keras.saving.load_model, convert[1:3])
    assert_same(after.weights, before.weights)
    assert [layer.compute_dtype[-2:] for layer in after.layers] == ["32", "32", "16", "32"]
    assert isinstance(after.optimizer, kerasmp.LossScaleOptimizer)


def test_compare_reads_a_file_and_writes_json_and_a_page(folder, capsys):
    model = keras.saving.load_model("a<b>&.keras")
    model.layers[0].name = "loud"  # TensorFlow cannot train a layer of the other name.
    model.save("a<b>&.keras")
    np.savez("weighted.npz", x=zoo.normal(8, 4), y=zoo.normal(8, 1), sample_weight=np.ones(8))
    flags = [
        "--data=weighted.npz",
        "--policies=mixed_float16",
        "--steps=1",
        "--json",
        "--html=c.html",
    ]
    assert main(["compare", "a<b>&.keras", *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["results"][found["best"]]["keep_float32"] == ["loud", "norm"]
    page = (folder / "c.html").read_text()
    assert ("a&lt;b&gt;" in page, "&quot;loud&quot;" in page, "<b>" in page) == (True, True, False)
    assert main(["compare", "good.keras", "--data=batch.npz"]) == 2
    assert "Compile the model" in capsys.readouterr().err


@pytest.mark.parametrize(
    "write",
    [
        lambda f, x: np.save(f, x),
        lambda f, x: np.savez(f, features=x),
        lambda f, x: np.savez_compressed(f, x=np.asfortranarray(x.astype(">f8"))),
    ],
)
def test_data_is_read_however_numpy_saved_it(folder, capsys, write):
    with open("data", "wb") as file:
        write(file, zoo.normal(8, 4))
    assert main(["diagnose", "a<b>&.keras", "--data=data", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["layers"][NAME]["activations"]["max"]
    assert found == pytest.approx(zoo.normal(8, 4).max() * 5e4)


@pytest.mark.filterwarnings("default:.*are not used")
def test_a_warning_is_one_line(folder, capsys):
    np.savez("odd.npz", x=zoo.normal(8, 4), labels=zoo.normal(8, 1))
    assert main(["diagnose", "good.keras", "--data=odd.npz"]) == 0
    first = capsys.readouterr().err.splitlines()[0]
    assert first == """kerasmp: warning: odd.npz has no "y", and ['labels'] are not used."""


@pytest.mark.process
@pytest.mark.skipif(not shutil.which("chromium"), reason="Needs chromium on the PATH.")
def test_the_html_report_stands_alone_and_names_stay_text_in_a_browser(folder):
    assert main(["diagnose", "a<b>&.keras", "--data", "batch.npz", "--html", "r.html"]) == 1
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += f"disable-component-update disable-sync dump-dom user-data-dir={folder / 'profile'}"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), (folder / "r.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>Diagnosis of a&lt;b&gt;&amp;.keras</title>" in dom
    assert "&lt;img src=x onerror=document[`title`]=1&gt;&amp;amp;</td>" in dom
    assert "<svg" in dom
    assert not any(word in dom for word in ("<img", "<script", "<link", "http", "url("))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("dignose", 'Did you mean "diagnose"'),
        ("diagnose", "Usage: kerasmp diagnose MODEL.keras"),
        ("diagnose good.keras", "`--data` is required"),
        ("diagnose good.keras --dta batch.npz", "Unknown command line flag"),
        ("diagnose none.keras --data batch.npz", "There is no file none.keras"),
        ("diagnose cut.keras --data batch.npz", "not a whole .keras file"),
        ("diagnose batch.npz --data batch.npz", "not a whole .keras file"),
        ("diagnose zip.keras --data batch.npz", "Cannot load zip.keras"),
        ("diagnose lambda.keras --data batch.npz", "Cannot load lambda.keras"),
        ("diagnose good.keras --data cut.npz", "must be a whole .npz"),
        ("diagnose good.keras --data pickle.npz", "must be a whole .npz"),
        ("diagnose good.keras --data good.keras", "must be a whole .npz"),
        ("diagnose good.keras --data unnamed.npz", "Received: ['arr_0']"),
        ("diagnose good.keras --data shape.npy --html kept.txt", "shape (None, 4)"),
        ("diagnose good.keras --data text.npy", "Cannot run good.keras on text.npy"),
        ("diagnose good.keras --data batch.npz --html no/r.html", "folder does not exist"),
        ("diagnose good.keras --data batch.npz --html good.keras", "would replace an input"),
        ("diagnose good.keras --data batch.npz --policy fp16", "policy='fp16'"),
        ("convert good.keras kept.keras", "`--policy` is required"),
        ("convert good.keras out.h5 --policy float32", 'ends in ".keras"'),
        ("convert good.keras kept.keras --policy mixed_float16 --keep_float32 hiden", '"hidden"'),
        ("convert code.keras kept.keras --policy mixed_float16", "after `load_model`"),
        ("demo --epochs 0", "epochs=0"),
        ("demo --plot kept.txt", "a picture's name"),
        ("bench --suite stpe", 'Did you mean "step"'),
    ],
)
def test_a_usage_error_is_one_line_and_changes_no_file(folder, capsys, command, message):
    for whole, cut in [("good.keras", "cut.keras"), ("batch.npz", "cut.npz")]:
        (folder / cut).write_bytes((folder / whole).read_bytes()[:300])
    for name in ("zip.keras", "kept.keras", "kept.txt"):
        shutil.copy("batch.npz", name)
    keras.Sequential([keras.Input((4,)), layers.Lambda(lambda x: x)]).save("lambda.keras")
    zoo.subclassed()[0].save("code.keras")
    np.savez("pickle.npz", x=np.array([{}]))
    np.savez("unnamed.npz", np.ones((2, 4)))
    np.save("shape.npy", np.ones((2, 5)))
    np.save("text.npy", np.full((2, 4), "a"))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert len(line) < 600
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_convert_writes_in_place_keeps_the_mode_and_takes_any_case(folder, capsys):
    path = (folder / "good.keras").rename("MODEL.KERAS")
    path.chmod(0o640)
    assert main(["convert", "MODEL.KERAS", "MODEL.KERAS", "--policy=mixed_bfloat16"]) == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    model = keras.saving.load_model(path.rename("lower.keras"))
    assert model.layers[0].compute_dtype == "bfloat16"
    assert_same(model.weights, mlp().weights)
    assert main(["convert", "--help"]) == 0
    assert "in place" in " ".join(capsys.readouterr().out.split())


def test_a_copy_that_does_not_load_is_reported_under_the_users_name(folder, capsys, monkeypatch):
    monkeypatch.setattr(keras.Model, "save", lambda _, path: path.write_text("cut short"))
    assert main(["convert", "good.keras", "out.keras", "--policy=float32"]) == 2
    assert capsys.readouterr().err.startswith("kerasmp: error: out.keras is not a whole")


def sparse_file(path, megabytes):
    """A valid file of zeros that takes no room on the disk."""
    np.lib.format.open_memmap(path, "w+", "float32", (megabytes * 62500, 4))


@pytest.mark.slow_on("jax", "torch")
def test_data_beyond_the_machines_memory_is_refused_from_its_header(folder, capsys):
    sparse_file("huge.npy", 900_000)
    assert main(["diagnose", "good.keras", "--data=huge.npy"]) == 2
    assert "take 900,000 MB, which does not fit in the memory" in capsys.readouterr().err
    os.truncate("huge.npy", 10**6)
    assert main(["diagnose", "good.keras", "--data=huge.npy"]) == 2
    assert "must be a whole .npz" in capsys.readouterr().err
    assert main(["diagnose", "--help"]) == 0
    assert "must fit in memory" in capsys.readouterr().out


@pytest.mark.process
@pytest.mark.slow_on("tensorflow", "jax", "torch")
def test_data_beyond_a_memory_cap_is_not_called_damaged(folder):
    sparse_file("large.npy", 512)
    program = """
import resource, psutil
from kerasmp.cli import data_files, inputs
model = inputs.load_model("good.keras")
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)
data_files.load("large.npy", model)
"""
    assert "take 512 MB, which does not fit" in python("-c", program, cwd=folder).stderr


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, lambda f, x, **_: np.save(f, x)])
@pytest.mark.filterwarnings("ignore:.*are not used")
def test_data_is_held_once_and_unused_arrays_not_at_all(folder, save, dtype):
    x, model = np.ones((2**20, 4), dtype), mlp()
    with open("data", "wb") as file:
        save(file, x=x, y=x[:1], unused=x)
    tracemalloc.start()
    found, *_ = data_files.load("data", model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.nbytes <= peak < 1.2 * x.nbytes
    assert (found.dtype, found.min(), found.max()) == (np.float32, 1, 1)


@pytest.mark.process
@pytest.mark.slow_on("jax", "torch")
def test_the_command_runs_without_tensorflows_noise(folder):
    done = command("diagnose", folder / "good.keras", "--data", folder / "batch.npz")
    assert done.returncode == 0
    assert [
        line for line in done.stderr.split("\n") if line.strip() and "diagnose:" not in line
    ] == []


def test_an_unzipped_model_opens_and_an_ignored_array_is_named(tmp_path, capsys):
    mlp("sgd", jit_compile=False).save(tmp_path / "folder", zipped=False)
    np.savez(tmp_path / "b.npz", x=np.ones((2, 4)), y=np.ones(2), sample_weights=np.ones(2))
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        assert main(["diagnose", str(tmp_path / "folder"), "--data", str(tmp_path / "b.npz")]) == 0
    assert "['sample_weights'] are not used" in capsys.readouterr().err
