"""Every Python example in the README and the docs, and every notebook, runs."""

import importlib.metadata
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import nbclient
import nbformat
import pytest

import kerasmp
from tests.helpers import BACKEND, KERAS, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# The warnings are KerasHub's own.
WITH_HUB = pytest.mark.download, pytest.mark.filterwarnings("ignore::UserWarning:keras")
ONLY, SLOW = pytest.mark.backends("tensorflow"), pytest.mark.slow_on("tensorflow")


def examples(page):
    """Returns the examples for this backend. One that is not for all says so in its first line."""
    found = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    needs = [re.match(r"# KERAS_BACKEND=(.+)", example) for example in found]
    ours = [e for e, need in zip(found, needs, strict=True) if not need or BACKEND in need[1]]
    return [example for example in ours if not example.split("\n")[0].endswith("train.py")]


def marked(paths, *marks):
    return [pytest.param(p, id=p.name, marks=WITH_HUB if "hub" in p.name else marks) for p in paths]


@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize("page", marked(filter(examples, PAGES)))
def test_a_pages_examples_run_in_order(page, strategy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # On CPUs, TensorFlow confuses the collectives of two such strategies in one process.
    source = "\n".join(examples(page)).replace("tf.distribute.MirroredStrategy()", "shared")
    # AutoGraph reads the source of what it converts.
    script = tmp_path / "examples.py"
    script.write_text(source, encoding="utf-8")
    runpy.run_path(str(script), {"shared": strategy})


@pytest.mark.process
@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.skipif(BACKEND == "torch" and KERAS < (3, 16), reason="This `fit` knows no DDP.")
def test_the_script_for_several_processes_runs_with_its_command(tmp_path):
    page = ROOT / "docs" / "distribution.md"
    pattern = rf"={BACKEND} train.py\n(.*?)```\s*```sh\n(.*?)```"
    texts = re.search(pattern, page.read_text(encoding="utf-8"), re.S).groups()
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = {"7001": str(a.getsockname()[1]), "7002": str(b.getsockname()[1])}
    script, command = (re.sub("700[12]", lambda port: ports[port[0]], text) for text in texts)
    (tmp_path / "job.py").write_text(examples(page)[0])
    (tmp_path / "train.py").write_text(script + "open(f'done{__import__(\"os\").getpid()}', 'w')")
    paths = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    env = os.environ | paths | {"no_proxy": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        ["bash", "-c", command], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=400
    )
    assert len(list(tmp_path.glob("done*"))) == 2, done.stderr[-3000:]
    assert done.stdout.count("Starting afresh") == 1


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_links_lead_to_files_and_headings_and_the_api_page_has_every_export():
    for page in PAGES:
        links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8"))
        for file, heading in links:
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not heading or heading in headings(target), f"{page.name}: {file}#{heading}"
    api = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in kerasmp.__all__ if f"`{name}" not in api] == []


def test_the_changelog_begins_with_this_version_and_gives_each_earlier_ones_commit():
    text = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    newest, *earlier = re.findall(r"^## (.*)", text, re.M)
    assert newest.startswith(f"{kerasmp.__version__},")
    assert all(re.fullmatch(r"[\d.]+, commit `[0-9a-f]{7}`", heading) for heading in earlier)


def test_the_files_that_the_architecture_names_exist():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`([\w/*]+\.py)`", text))
    files = [*ROOT.glob("*.py"), *ROOT.glob("kerasmp/**/*.py"), *ROOT.glob("tests/**/*.py")]
    assert [name for name in named if not any(file.match(name) for file in files)] == []


@pytest.mark.process
@pytest.mark.parametrize("path", marked(NOTEBOOKS[:1], ONLY) + marked(NOTEBOOKS[1:5], ONLY, SLOW))
def test_a_notebook_runs_and_shows_its_plots(path, tmp_path):
    """The sixth has a test of its own."""
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace('bench("--suite", "step")', 'bench("--quick")')
        cell.source = cell.source.replace('"selftest.json"]', '"selftest.json", "--seconds=40"]')
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=900)
    nbformat.write(notebook, tmp_path / path.name)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        (["_kerasmp_command.py"], "[demo]"),
        (["work/clone/_kerasmp_command.py"], "/work/clone[demo]"),
        (["work/kerasmp-0.1.0-py3-none-any.whl"], "/work/kerasmp-0.1.0-py3-none-any.whl[demo]"),
        (["work/kerasmp-main.zip"], "/work/kerasmp-main.zip[demo]"),
        (["work/other.zip"], None),
    ],
)
def test_the_install_cell_finds_kerasmp_or_says_what_to_do(
    files, wanted, tmp_path, monkeypatch, capsys
):
    for path in (tmp_path / name for name in ["work/notebook.ipynb", *files]):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("KERAS_BACKEND", BACKEND)
    monkeypatch.setattr("importlib.metadata.distributions", lambda **_: [])
    with mock.patch("subprocess.run", return_value=mock.Mock(returncode=0)) as pip:
        exec(nbformat.read(NOTEBOOKS[0], 4).cells[1].source, {})
    assert [call.args[0][-1] for call in pip.mock_calls] == [f"{tmp_path}{wanted}"] * bool(wanted)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Installed" if wanted else "Upload")


def test_all_notebooks_have_that_cell():
    assert len({nbformat.read(path, 4).cells[1].source for path in NOTEBOOKS}) == 1


@pytest.mark.parametrize(
    ("keras", "installs"), [("3.13.2", True), ("3.16.0", True), ("3.15.1", False)]
)
def test_the_sixth_notebook_installs_a_keras_with_groups(keras, installs):
    found = [
        SimpleNamespace(name="keras", version=keras),
        SimpleNamespace(name="keras_hub", version="0.32.0"),
    ]
    with mock.patch("importlib.metadata.distributions", return_value=found):
        names = {"importlib": importlib, "sys": sys, "subprocess": (pip := mock.Mock())}
        exec(nbformat.read(NOTEBOOKS[5], 4).cells[3].source, names)
    assert ["keras>=3.15,<3.16" in call.args[0] for call in pip.mock_calls] == [True] * installs


def test_each_script_for_several_processes_chooses_its_gpu():
    page = (ROOT / "docs" / "distribution.md").read_text(encoding="utf-8")
    ways = {"tensorflow": "CUDA_VISIBLE_DEVICES=$i", "jax": "local_device_ids=[rank]"}
    for backend, way in (ways | {"torch": "torch.cuda.set_device("}).items():
        assert way in re.search(rf"={backend} train.py\n.*?```sh\n.*?```", page, re.S)[0]
