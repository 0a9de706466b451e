"""Progress, as a bar on a terminal or as lines in a log. Short phases show nothing."""

from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

BAR_DELAY, BAR_INTERVAL = 0.3, 0.1  # Seconds.
LOG_DELAY, LOG_INTERVAL = 3.0, 15.0


class Bar:
    """It is drawn only when told to, since a drawing thread would not be safe across fork."""

    def __init__(self) -> None:
        self._phase, self._due = "", 0.0
        self._shown: Progress | None = None

    def update(self, phase: str, done: int, total: int) -> None:
        if phase != self._phase:
            self.close()
            self._phase, self._due = phase, monotonic() + BAR_DELAY
        if done == total:
            self.close()
        elif monotonic() >= self._due:
            self._due = monotonic() + BAR_INTERVAL
            self._shown = bar = self._shown or _start_bar(phase)
            bar.update(bar.task_ids[0], completed=done, total=total or None, refresh=True)

    def close(self) -> None:
        if self._shown:
            self._shown.stop()
            self._shown = None


def _start_bar(phase: str) -> "Progress":
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = Progress(
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(escape(phase))
    bar.start()
    return bar


class Log:
    def __init__(self) -> None:
        self._phase, self._start, self._due = "", 0.0, 0.0

    def update(self, phase: str, done: int, total: int, every_phase: bool) -> str:
        """The line to print now, if any."""
        now = monotonic()
        if phase != self._phase:
            self._phase, self._start, self._due = phase, now, now + LOG_DELAY
        elapsed = now - self._start
        if done == total:
            self._phase = ""
            return f"{phase}: done in {elapsed:.1f} s" * (every_phase or elapsed > LOG_DELAY)
        if now < self._due:
            return ""
        self._due = now + LOG_INTERVAL
        return f"{phase}: {done / total:.0%}" if total > 0 else f"{phase}..."
