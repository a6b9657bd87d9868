"""Running nodes, and a training on them whose steps and messages are timed."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runs import WARMUP, Command, RunError

Start = Callable[[Command], "subprocess.Popen[str]"]


def start_here(command: Command, keep_open: tuple[int, ...] = ()) -> subprocess.Popen[str]:
    words = [str(word) for word in command]
    return subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, pass_fds=keep_open
    )


class Node:
    """A `troupe node` with one thread, on one core, and with a cache of its own."""

    def __init__(self, program: Path, index: int, listen: str, start: Start = start_here) -> None:
        cores = sorted(os.sched_getaffinity(0))
        self.on_core: Command = ["taskset", "--cpu-list", cores[index % len(cores)]]
        self.cache = tempfile.TemporaryDirectory()
        self.command = [*self.on_core, program, "node", "--threads=1", "--transport=tcp"]
        self.address, self.launch = listen, start
        self.start()

    def start(self) -> None:
        flags = [f"--listen={self.address}", f"--cache-dir={self.cache.name}"]
        self.process = self.launch([*self.command, *flags])
        line = next(iter(self.process.stdout or ()), "")
        if "listening" not in line:
            raise RunError(f"a node did not start: {line}")
        self.address = line.split()[-1]

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()

    def close(self) -> None:
        self.kill()
        self.cache.cleanup()


@contextlib.contextmanager
def on_loopback(program: Path, count: int) -> Iterator[list[Node]]:
    with contextlib.ExitStack() as stack:
        nodes = (Node(program, index, "127.0.0.1:0") for index in range(count))
        yield [stack.enter_context(contextlib.closing(node)) for node in nodes]


def flag_for(nodes: list[Node]) -> str:
    return "--nodes=" + ",".join(node.address for node in nodes)


@dataclass
class Training:
    """One run, which may take several drivers. `command` must print its metrics."""

    command: Command
    out: Path
    start: Start = start_here
    lines: list[tuple[float, str]] = field(default_factory=list)  # All but the steps.
    ends: dict[int, float] = field(default_factory=dict)  # When each step first ended.
    records: dict[int, dict[str, Any]] = field(default_factory=dict)
    repeated: int = 0

    def steps(self, *flags: str) -> Iterator[int]:
        """Starts a driver, and yields each new step."""
        with self.start([*self.command, f"--out={self.out}", *flags]) as self.driver:
            for line in self.driver.stdout or ():
                if not line.startswith("{"):
                    self.lines.append((time.monotonic(), line.rstrip()))
                elif (step := (record := json.loads(line))["step"]) in self.ends:
                    self.repeated += 1
                else:
                    self.ends[step], self.records[step] = time.monotonic(), record
                    yield step
        if self.driver.returncode > 0:
            raise RunError("\n".join(line for _, line in self.lines[-20:]))

    def run(self, *flags: str) -> Training:
        for _ in self.steps(*flags):
            pass
        return self

    def seconds(self, after: int = WARMUP) -> float:
        """From the end of that step to the end of the last."""
        return self.ends[max(self.ends)] - self.ends[after]

    def said(self, words: str) -> list[tuple[float, str]]:
        return [(when, line) for when, line in self.lines if words in line]

    def expect_weights_of(self, other: Training) -> None:
        def digests(run: Training) -> list[bytes]:
            files = sorted(run.out.glob("*.safetensors"))
            return [hashlib.sha256(file.read_bytes()).digest() for file in files]

        if not digests(self) or digests(self) != digests(other):
            raise RunError("the weights differ from the undisturbed run's")
