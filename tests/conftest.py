"""One suite for every backend: KERAS_BACKEND chooses."""

import gc
import itertools
import os
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Spinning threads would starve the other workers.

import keras
import pytest

BACKEND = keras.backend.backend()
collect_ignore = [f"backend/{name}" for name in {"tensorflow", "jax", "torch"} - {BACKEND}]

if BACKEND == "tensorflow":
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


def pytest_addoption(parser):
    about = "Also the tests marked `slow_on`, and every combination of each test's options."
    parser.addoption("--full", action="store_true", help=about)


def pytest_configure(config):
    if not config.getoption("full"):
        {"tensorflow": trace_quickly, "jax": compile_quickly}.get(BACKEND, lambda _: None)(config)


def trace_quickly(_):
    from tensorflow.python.util import tf_stack

    # Optimizing a graph takes longer than the few steps that a test runs it for.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    # Each op would keep the stack that made it, for its error messages.
    stack = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda *_, **__: stack


def compile_quickly(config):
    """Compiling is half of the tests' time, and many compile the same programs. Through the
    environment, these settings reach the other workers and the programs that tests start."""
    import jax

    config.add_cleanup((folder := tempfile.TemporaryDirectory()).cleanup)
    for name, value in {
        "jax_disable_most_optimizations": True,
        "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR", folder.name),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    # Another worker is still writing that entry.
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")
    if jax.__version__.startswith("0.10."):  # A version that does not know the flag would abort.
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def pytest_collection_modifyitems(config, items):
    """Deselects the tests for other backends and, without `--full`, the slow and repeated cases."""
    chosen = list(filter(is_for_this_backend, items))
    if not config.getoption("full"):
        quick = itertools.filterfalse(is_slow, chosen)
        tests = itertools.groupby(quick, lambda item: (item.path, item.originalname))
        chosen = [item for _, cases in tests for item in with_each_option_once(list(cases))]
    kept = set(chosen)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = chosen
    # Tracing makes many objects, and each collection would walk through the frameworks' own.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_deselected(items):
    """Notes the deselected tests for `pytest_testnodedown`, if this is a worker of xdist."""
    for item in items:
        output = getattr(item.config, "workeroutput", {})
        output.setdefault("deselected", []).append(item.nodeid)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Puts the deselected tests into the summary, from which xdist would leave them out.

    Every worker collects all the tests, so any worker's list is the whole one.
    """
    deselected = getattr(node, "workeroutput", {}).get("deselected")
    if deselected:
        node.config.pluginmanager.get_plugin("terminalreporter").stats["deselected"] = deselected


def is_for_this_backend(item):
    return all(BACKEND in marker.args for marker in item.iter_markers("backends"))


def is_slow(item):
    if BACKEND == "jax" and "'run_eagerly': True" in item.name:
        return True  # Run op by op, JAX compiles each op.
    return any(BACKEND in marker.args for marker in item.iter_markers("slow_on"))


def with_each_option_once(cases):
    """Returns a few of one test's cases, among which each value of each option still occurs."""

    def options(case):
        given = dict(getattr(getattr(case, "callspec", None), "params", {}))
        lists = [mark.args[0] for mark in case.iter_markers("parametrize")]
        groups = [(names,) if isinstance(names, str) else tuple(names) for names in lists]
        groups += [(name,) for name in given if not any(name in group for group in groups)]
        return {(group, *(id(given[name]) for name in group)) for group in groups}

    chosen, seen = [], set()
    while (best := max(cases, key=lambda case: len(options(case) - seen))) not in chosen:
        if chosen and options(best) <= seen:
            break
        chosen.append(best)
        seen |= options(best)
    return [case for case in cases if case in chosen]


@pytest.fixture(autouse=True)
def _fresh_keras(request):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    # To free an earlier test's graphs takes time, but those of all the tests fill 24 GB.
    if request.config.getoption("full"):
        gc.collect()
    gc.freeze()


@pytest.fixture(autouse=BACKEND == "jax", scope="module")
def _without_earlier_programs():
    """Each compiled program maps some memory, and Linux allows a process only 65,530 maps."""
    import jax

    jax.clear_caches()


@pytest.fixture(autouse=True)
def _the_same_cpu_everywhere(monkeypatch):
    """A test of what depends on it gives both answers itself."""
    from kerasmp._internal import cpu

    own, real = cpu.flags, cpu.flags()
    without_bfloat16 = real and real - {"amx_bf16", "avx512_bf16"}
    monkeypatch.setattr(cpu, "flags", lambda: without_bfloat16 if own() == real else own())


@pytest.fixture(autouse=BACKEND == "torch")
def _no_compiled_updates(request, monkeypatch):
    """Each takes seconds to compile. They have tests of their own."""
    if not request.config.getoption("full"):
        monkeypatch.setattr("kerasmp.backend.torch.sweep.COMPILED_FROM", 2**62)


@pytest.fixture(params=["branching", "selecting"])
def form(request, monkeypatch):
    """Runs a test in the step's form for CPUs, and in that for accelerators."""
    monkeypatch.setenv("KERASMP_ACCELERATOR_FORM", str(int(request.param == "selecting")))
    return request.param


@pytest.fixture
def selecting(monkeypatch):
    monkeypatch.setenv("KERASMP_ACCELERATOR_FORM", "1")


@pytest.fixture(scope="session")
def strategy():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]) if BACKEND == "tensorflow" else None
