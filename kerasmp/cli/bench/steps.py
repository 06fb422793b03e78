"""The optimizer's step alone. `shrink` divides the sizes, for a quick look."""

import dataclasses

import keras

from kerasmp.cli.bench.contenders import Work
from kerasmp.cli.bench.timing import Contender, Result, race

Adam, SGD = keras.optimizers.Adam, keras.optimizers.SGD


def large(rounds: int, shrink: int) -> list[Result]:
    work = Work([(512, 512)] * max(64 // shrink, 1))
    contenders: dict[str, Contender] = {}
    for name, make in [("kerasmp", work.ours), ("stock", work.stock), ("bare Adam", work.bare)]:
        contenders |= {name: make(Adam), f"{name}, XLA": make(Adam, xla=True)}
    if torch := work.torch():
        contenders["PyTorch"] = torch
    contenders |= {"stream": work.stream(xla=False), "stream, XLA": work.stream(xla=True)}
    size = sum(grad.size for grad in work.grads) / 2**20
    result = race(
        f"Adam step: {size:g}M parameters in {len(work.shapes)} tensors", contenders, rounds
    )

    # A step must read the gradients twice, and read and write the weights and both moments.
    streams = [result.timings.pop(name) for name in ("stream", "stream, XLA")]
    best = min(streams, key=lambda timing: timing.median)
    result.timings["bandwidth limit"] = dataclasses.replace(
        best, median=best.median * 8 / 6, spread=best.spread * 8 / 6
    )
    result.notes.append(f"Streaming moves {6 * 4 * size * 2**20 / best.median / 1e9:.1f} GB/s.")
    if not torch:
        result.notes.append("PyTorch did not run: it comes with the extra kerasmp[torch].")
    result.compare("kerasmp", "stock", 0.40)
    result.compare("kerasmp", "bare Adam", 0.50)
    result.compare("kerasmp, XLA", "stock, XLA", 0.60)
    result.compare("kerasmp, XLA", "bare Adam, XLA")
    result.compare("kerasmp", "PyTorch", 0.90)
    result.compare("kerasmp", "bandwidth limit", 1.4)
    return [result]


def many(rounds: int, shrink: int) -> list[Result]:
    """Without XLA, which needs many minutes to compile the stock step for so many tensors."""
    work = Work([(32, 32)] * (600 // shrink))
    contenders = {"kerasmp": work.ours(Adam), "stock": work.stock(Adam)}
    if torch := work.torch():
        contenders["PyTorch"] = torch
    result = race(f"Adam step: {len(work.shapes)} tensors of 32x32", contenders, rounds)
    result.compare("kerasmp", "stock", 0.60)
    result.compare("kerasmp", "PyTorch")
    result.compare_first("kerasmp", "stock", 0.50)
    return [result]


def sparse(rounds: int, shrink: int) -> list[Result]:
    work = Work([(1_000_000 // shrink, 64)], rows=512)
    contenders = {
        "kerasmp": work.ours(SGD),
        "stock": work.stock(SGD),
        "stock, XLA": work.stock(SGD, xla=True),
    }
    result = race(f"SGD step: 512 rows of a {work.shapes[0][0]:,}x64 embedding", contenders, rounds)
    result.compare("kerasmp", "stock", 0.10)
    result.compare("kerasmp", "stock, XLA")
    return [result]


def growth(rounds: int, shrink: int) -> list[Result]:
    """Both sizes of the first pair are beyond the caches, which would flatter the smaller."""
    results = []
    for title, small, big in [
        ("parameters", [(512 // shrink, 512)] * 32, [(5120 // shrink, 512)] * 32),
        ("tensors", [(32, 32)] * (60 // shrink), [(32, 32)] * (60 // shrink * 10)),
    ]:
        sizes = {"1x": Work(small).ours(Adam), "10x": Work(big).ours(Adam)}
        contenders = {name: dataclasses.replace(c, weights=None) for name, c in sizes.items()}
        results.append(race(f"kerasmp's Adam step on ten times the {title}", contenders, rounds))
        results[-1].compare("10x", "1x")
        results[-1].compare_first("10x", "1x")
    return results
