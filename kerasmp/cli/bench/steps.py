"""Times the optimizer's step alone.

`shrink` divides the sizes, for a quick run. All contenders get the same gradients, which stay on
the device. On TensorFlow each is a concrete function that captures them, which leaves out the cost
of passing arguments. On JAX each is one `jit` with donated buffers. TensorFlow's 600 tensors have
no peer under XLA, which needs many minutes to compile the stock step.

PyTorch's peers run `clip_grad_norm_` too, and `GradScaler` has fused Adam. Refilling the gradients
that they overwrite is not timed. torchao rounds stochastically, and bitsandbytes does not.

The bandwidth limit is eight passes over the parameters, at the rate of an in-place `a += b`: the
gradients are read twice, and the weights and both moments read and written.
"""

import contextlib
import dataclasses

import keras

from kerasmp.cli.bench.timing import Contender, Result, race
from kerasmp.cli.bench.work import Framework, Work

Adam = keras.optimizers.Adam
SGD = keras.optimizers.SGD


def large(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    work = Work(framework, [(512, 512)] * max(64 // shrink, 1))
    contenders: dict[str, Contender] = {}
    for name, make in [("kerasmp", work.ours), ("stock", work.stock), ("bare Adam", work.bare)]:
        contenders[name] = make(Adam)
        if framework.has_xla_switch:
            contenders[f"{name}, XLA"] = make(Adam, xla=True)
    size = sum(grad.size for grad in work.grads)
    streams = {f"stream {i}": stream for i, stream in enumerate(framework.streams(size), 1)}
    title = f"Adam step: {size / 2**20:g}M parameters in {len(work.shapes)} tensors"
    result = _race_with_peer(title, framework, work, contenders | streams, rounds)

    if streams:
        # A stream moves six arrays. A step must read the gradients twice, and read and write the
        # weights and both moments.
        best = min(map(result.timings.pop, streams), key=lambda timing: timing.median)
        result.timings["bandwidth limit"] = dataclasses.replace(
            best, median=best.median * 8 / 6, spread=best.spread * 8 / 6
        )
        result.notes.append(f"Streaming moves {6 * 4 * size / best.median / 1e9:.1f} GB/s.")
    targets = framework.targets["step"]
    for peer in ("stock", "bare Adam", "stock, XLA", "bare Adam, XLA", framework.peer):
        result.compare("kerasmp, XLA" if "XLA" in peer else "kerasmp", peer, targets.get(peer))
    result.compare("kerasmp", "bandwidth limit", 1.4)
    return [result]


def many(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    """Times a step on many small tensors.

    On TensorFlow it runs without XLA, which needs many minutes to compile the stock step there.
    """
    work = Work(framework, [(32, 32)] * (framework.small_tensors // shrink))
    contenders = {"kerasmp": work.ours(Adam), "stock": work.stock(Adam)}
    idle = framework.idle_step(work)
    if idle:
        contenders["passing the arguments"] = idle
    title = f"Adam step: {len(work.shapes)} tensors of 32x32"
    result = _race_with_peer(title, framework, work, contenders, rounds)
    targets = framework.targets["many"]
    for peer in ("stock", framework.peer):
        result.compare("kerasmp", peer, targets.get(peer))
    if idle:
        result.compare("passing the arguments", "stock")
    result.compare_first("kerasmp", "stock", targets.get("first step"))
    return [result]


def sparse(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    work = Work(framework, [(1_000_000 // shrink, 64)], rows=512)
    contenders = {
        "kerasmp": work.ours(SGD),
        "stock": work.stock(SGD),
        "stock, XLA": work.stock(SGD, xla=True),
    }
    result = race(f"SGD step: 512 rows of a {work.shapes[0][0]:,}x64 embedding", contenders, rounds)
    result.compare("kerasmp", "stock", 0.10)
    result.compare("kerasmp", "stock, XLA")
    return [result, *(_many_ids(framework, rounds, ids // shrink) for ids in (16_384, 65_536))]


def _many_ids(framework: Framework, rounds: int, ids: int) -> Result:
    """Times a step with as many ids as a long text gives, compiled as it would be on a GPU."""
    work = Work(framework, [(100_000, 64)], rows=ids)
    contenders = {}
    for make in (SGD, Adam):
        contenders[f"kerasmp, {make.__name__}"] = work.ours(make, xla=True)
        contenders[f"stock, {make.__name__}"] = work.stock(make, xla=True)
    contenders = {name: dataclasses.replace(c, weights=None) for name, c in contenders.items()}
    result = race(f"Step under XLA: {ids:,} ids of a 100,000x64 embedding", contenders, rounds)
    for name in ("SGD", "Adam"):
        result.compare(f"kerasmp, {name}", f"stock, {name}", 1.0)
    return result


def growth(framework: Framework, rounds: int, shrink: int) -> list[Result]:
    """Times the step on ten times the parameters, and on ten times the tensors.

    Both sizes of the first pair exceed the CPU's caches, which would otherwise favour the smaller
    one.
    """
    results = []
    few = max(framework.small_tensors // 10 // shrink, 1)
    for title, small, big in [
        ("parameters", [(512 // shrink, 512)] * 32, [(5120 // shrink, 512)] * 32),
        ("tensors", [(32, 32)] * few, [(32, 32)] * few * 10),
    ]:
        sizes = {"1x": Work(framework, small).ours(Adam), "10x": Work(framework, big).ours(Adam)}
        contenders = {name: dataclasses.replace(c, weights=None) for name, c in sizes.items()}
        results.append(race(f"kerasmp's Adam step on ten times the {title}", contenders, rounds))
        results[-1].compare("10x", "1x")
        results[-1].compare_first("10x", "1x")
    return results


def _race_with_peer(
    title: str, framework: Framework, work: Work, contenders: dict[str, Contender], rounds: int
) -> Result:
    with contextlib.ExitStack() as stack:
        peer = framework.peer_step(work, stack)
        result = race(title, contenders | ({framework.peer: peer} if peer else {}), rounds)
    if not peer:
        result.notes.append(f"{framework.peer} did not run: it is not installed for this device.")
    return result
