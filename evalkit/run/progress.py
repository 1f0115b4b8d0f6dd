"""Progress on stderr: a bar in a terminal, and a line now and then in a log."""

import time
from collections.abc import Sequence
from typing import Self

from rich import progress as bars
from rich.console import Console

from evalkit.backends.requests import Losses
from evalkit.units import counted, format_duration

_FIRST_LINE_SECONDS, _LINE_SECONDS = 3, 30


class Progress:
    def __init__(self, label: str, shown: bool, unit: str = "tokens", later: Sequence[float] = ()) -> None:
        """`later` has the work of each run that the command will make after this one, as a multiple of this one's."""
        self._label, self._unit, self._later = label, unit, later
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False)
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TimeElapsedColumn(),
            bars.TextColumn("{task.fields[status]}"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (shown and self._console.is_interactive),
        )
        self._task = self._bar.add_task(label, total=1, status="on the first batch")
        self._share = self._resumed_share = self._nats = 0.0
        self._tokens = self._resumed_tokens = self._targets = 0

    def __enter__(self) -> Self:
        self._start = time.monotonic()
        self._next_line = self._start + _FIRST_LINE_SECONDS
        self._bar.start()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if error is None and self._tokens:
            self._print(f"done in {format_duration(time.monotonic() - self._start)}")

    def advance(self, share: float, tokens: int, losses: Losses | None = None, resumed: bool = False) -> None:
        self._share, self._tokens = self._share + share, self._tokens + tokens
        if losses is not None:
            self._targets, self._nats = self._targets + len(losses), self._nats + float(losses.sum(dtype=float))
        if resumed:
            self._resumed_share += share
            self._resumed_tokens += tokens
            return
        now = time.monotonic()
        to_do = max(0, 1 - self._share) + sum(self._later)
        left = (now - self._start) * to_do / max(self._share - self._resumed_share, 1e-9)
        state = f"{self._share:.0%}, about {format_duration(left)} left"
        state += f" with {counted(len(self._later), 'more run')}" if self._later else ""
        self._bar.update(self._task, completed=self._share, status=self._status(state))
        if self._bar.disable and now >= self._next_line and self._share < 0.999:
            self._next_line = now + _LINE_SECONDS
            self._print(state)

    def _status(self, state: str) -> str:
        rate = (self._tokens - self._resumed_tokens) / max(time.monotonic() - self._start, 1e-9)
        loss = f", loss {self._nats / self._targets:.4f}" if self._targets else ""
        return f"{state}, {rate:,.0f} {self._unit}/s{loss}"

    def _print(self, state: str) -> None:
        self._console.print(f"{self._label}: {self._status(state)}", soft_wrap=True)
