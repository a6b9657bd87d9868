"""One timed run of Troupe or of PyTorch, each in processes of its own."""

from __future__ import annotations

import contextlib
import gzip
import json
import random
import re
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workloads import MICROBATCHES, WORKLOADS

HERE = Path(__file__).resolve().parent
WARMUP = 2  # The optimizer's state is first touched after one step.
UNET_BATCH = 32
Command = Sequence[object]


class RunError(Exception):
    """A contender failed. The message ends with what it printed."""


@dataclass
class Run:
    speed: float  # Tokens or images per second, in the median step.
    peak_mib: float = 0  # Resident, summed over the processes.
    start_s: float = 0  # From the launch to the start of the first step.
    idle: list[float] = field(default_factory=list)  # Each stage's share of the median step.


def output_of(
    command: Command, environment: Mapping[str, str] | None = None
) -> Iterator[tuple[str, float, int]]:
    """Yields each line with the seconds since the launch, and the process's id."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as errors:
        launch = time.monotonic()
        with subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment
        ) as process:
            for line in process.stdout or ():
                yield line, time.monotonic() - launch, process.pid
        if process.returncode != 0:
            errors.seek(0)
            failure = f"{' '.join(words)} failed with status {process.returncode}"
            raise RunError(f"{failure}:\n{errors.read()[-2000:]}")


def json_from(command: Command) -> Any:
    return json.loads("".join(line for line, _, _ in output_of(command)))


def peaks_of(pid: int) -> dict[int, float]:
    """The peak resident MiB so far of a process and of its descendants, as far as they live."""
    peaks = {}
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            peaks[pid] = int(found[1]) / 1024
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                peaks |= peaks_of(int(child))
    return peaks


def troupe_command(
    program: Path, workload: str, steps: int, flags: Sequence[str], folder: Path, tied: bool = False
) -> Command:
    """Writes its inputs into `folder`. It prints its metrics."""
    w = WORKLOADS[workload]
    w.write(folder, tied)
    command = [program, "train", f"--model={folder}", f"--data={folder}/tokens.bin"]
    command += [f"--batch={w.batch}", f"--seq={w.seq}", f"--microbatches={MICROBATCHES}"]
    return [*command, "--dropout=0", f"--steps={WARMUP + steps}", "--metrics=/dev/stdout", *flags]


def run_troupe(
    program: Path, workload: str, steps: int, flags: Sequence[str], tied: bool = False
) -> Run:
    peaks: dict[int, float] = {}
    records, first_end = [], 0.0
    with tempfile.TemporaryDirectory() as folder:
        command = troupe_command(program, workload, steps, flags, Path(folder), tied)
        for line, seconds, pid in output_of(command):
            if line.startswith("{") and "step_s" in (record := json.loads(line)):
                records.append(record)
                first_end = first_end or seconds
                peaks |= peaks_of(pid)
    timed = records[WARMUP:]
    idle = zip(*(record["idle"] for record in timed if "idle" in record), strict=True)
    return Run(
        speed=statistics.median(record["tokens_per_s"] for record in timed),
        peak_mib=sum(peaks.values()),
        start_s=first_end - records[0]["step_s"],
        idle=[statistics.median(shares) for shares in idle],
    )


def torch_command(workload: str, steps: int, flags: Sequence[str]) -> Command:
    command = [sys.executable, HERE / "torch_peer.py", *flags, f"--workload={workload}"]
    return [*command, f"--steps={steps}", f"--warmup={WARMUP}"]


def run_torch(workload: str, steps: int, flags: Sequence[str]) -> Run:
    result = json_from(torch_command(workload, steps, flags))
    if not result.get("compile_vectorized", True):
        raise SystemExit("torch.compile makes no vector code here, which would be unfair to it")
    return Run(result["tokens_per_s"], result["peak_rss_sum_mib"], result["start_s"])


def run_troupe_unet(program: Path) -> Run:
    """The example on random images, timed between its reports at steps 50, 100 and 150."""
    with tempfile.TemporaryDirectory() as folder:
        for name, count in (("train", 4096), ("t10k", 16)):
            images = struct.pack(">4I", 0x803, count, 28, 28) + random.randbytes(count * 28 * 28)
            Path(folder, f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images, 1))
        command = [program, f"--data={folder}", f"--picture={folder}/unet.png", "--stages=2"]
        command += ["--threads=1", "--steps=150", f"--batch={UNET_BATCH}"]
        reports = [seconds for line, seconds, _ in output_of(command) if line.startswith("step")]
    return Run(100 * UNET_BATCH / (reports[-1] - reports[0]))


def run_torch_unet(flags: Sequence[str]) -> Run:
    command = [sys.executable, HERE / "torch_unet_peer.py", f"--batch={UNET_BATCH}", *flags]
    return Run(json_from(command)["images_per_s"])


def kernel_counter(program: Path, name: str, counter: str) -> float:
    """One counter of one of kernel_bench's benchmarks."""
    command = [program, f"--benchmark_filter=^{name}$", "--benchmark_format=json"]
    return float(json_from(command)["benchmarks"][0][counter])
