"""Lets several trainings take one step each in turn, while the others are suspended.

A shared machine's speed drifts within seconds, so whole runs of a minute compare badly. Steps that
follow each other see nearly the same machine.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from runs import WARMUP, Command, output_of, peaks_of


@dataclass
class Step:
    seconds: float  # For which it ran.
    report: dict[str, Any]  # The line that it printed.
    peak_mib: float  # Resident so far, summed over the processes.


class Suspended:
    """A training that prints a line with "step_s" after each step, and runs only when told."""

    def __init__(self, command: Command) -> None:
        self.lines = output_of(command)
        self.processes: list[int] = []
        self.steps: list[Step] = []

    def step(self) -> None:
        start = time.monotonic()
        self.send(signal.SIGCONT)
        line, pid = next((line, pid) for line, _, pid in self.lines if '"step_s"' in line)
        self.processes = self.processes or list(peaks_of(pid))
        self.send(signal.SIGSTOP)
        seconds = time.monotonic() - start
        self.steps.append(Step(seconds, json.loads(line), sum(peaks_of(pid).values())))

    def send(self, number: signal.Signals) -> None:
        for pid in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


@contextlib.contextmanager
def warmed_up(command: Command) -> Iterator[Suspended]:
    training = Suspended(command)
    try:
        for _ in range(WARMUP):
            training.step()
        yield training
    finally:
        training.send(signal.SIGCONT)
    for _ in training.lines:  # To its end, which reports a failure.
        pass


def take_turns(commands: Sequence[Command], turns: int) -> list[list[Step]]:
    """Each one's steps, the warm-up's included. Each must train for `turns` steps after that."""
    with contextlib.ExitStack() as stack:
        trainings = [stack.enter_context(warmed_up(command)) for command in commands]
        for _ in range(turns):
            for training in trainings:
                training.step()
    return [training.steps for training in trainings]
