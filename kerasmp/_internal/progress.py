"""One line on stderr that says what a long job is doing, on a terminal or in a notebook."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn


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
