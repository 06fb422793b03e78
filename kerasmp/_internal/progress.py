"""Shows what a long job is doing in one line on stderr, in a terminal or a notebook."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

_SECONDS_BEFORE_SHOWING = 2.0


@contextlib.contextmanager
def progress_line(job: str | None) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows the job's current phase, and removes the line at the end.

    If `job` is None, or if the output goes to a file, nothing is shown.
    """
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    if job is None or not (console.is_terminal or console.is_jupyter):
        yield lambda _: None
        return
    # The line is only redrawn on request, since a refresh thread would disturb the timings of
    # `compare`.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task(job)
        yield lambda phase: progress.update(task, description=f"{job}: {phase}", refresh=True)


@contextlib.contextmanager
def after_a_while(job: str | None) -> Iterator[None]:
    """Shows the job's name and its elapsed time, but only once it has run for two seconds."""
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
    timer = threading.Timer(_SECONDS_BEFORE_SHOWING, progress.start)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if progress.live.is_started:
            progress.stop()
