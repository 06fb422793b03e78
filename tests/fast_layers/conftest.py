import pytest

from tests.helpers import BACKEND


@pytest.fixture
def seeds(request):
    """Few random cases, or many with `--full`."""
    return range(15 if request.config.getoption("full") else 3)


@pytest.fixture(autouse=BACKEND == "tensorflow")
def _as_users_run_it(monkeypatch):
    """Turns the graph optimizer on, and has small tensors take the programs of large ones."""
    import tensorflow as tf

    monkeypatch.setattr("kerasmp.backend.tensorflow.layer_kernels.COMPILED_FROM", 0)
    was_off = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer", False)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": was_off})


@pytest.fixture
def short_blocks(monkeypatch):
    """Makes more than 8 tokens long, and cuts them into blocks of at most 5."""
    monkeypatch.setattr("kerasmp.fast_layers.attention_blocks.SHORT", 8)
    monkeypatch.setattr("kerasmp.fast_layers.attention_blocks.BLOCK", 5)
    monkeypatch.setattr("kerasmp.fast_layers.attention_dropout.OWN_FROM", 0)


@pytest.fixture(params=["cpu", "gpu"] if BACKEND == "torch" else ["cpu"])
def each_kernel(request, monkeypatch):
    """On PyTorch, also runs a test with the kernels that a GPU would take."""
    monkeypatch.setenv("KERASMP_ACCELERATOR_FORM", str(int(request.param == "gpu")))
