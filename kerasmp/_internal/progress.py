"""One line on stderr that says what a long job is doing, on a terminal or in a notebook."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

PATIENCE = 2.0  # Seconds.


@contextlib.contextmanager
def progress_line(job: str | None) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows a stage. The line goes when the job ends. None shows nothing."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    if job is None or not (console.is_terminal or console.is_jupyter):
        yield lambda _: None
        return
    # A thread that redraws would disturb what `compare` times.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task(job)
        yield lambda stage: progress.update(task, description=f"{job}: {stage}", refresh=True)


@contextlib.contextmanager
def after_a_while(job: str | None) -> Iterator[None]:
    """The same line with its time running, once the job has taken two seconds."""
    console = Console(stderr=True)
    if job is None or not (console.is_terminal or console.is_jupyter):
        yield
        return
    columns = TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=1,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    progress.add_task(job)
    timer = threading.Timer(PATIENCE, progress.start)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if progress.live.is_started:
            progress.stop()
