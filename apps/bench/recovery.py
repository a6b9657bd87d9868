"""Measures what checkpoints cost, and how long a recovery takes, in one run of `troupe train`.

A checkpoint's stall is the time by which the steps after it exceed the median step. A recovery
lasts from the signal to the start of the first step that is replayed.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import statistics
import tempfile
from pathlib import Path

import runs
from workloads import MICROBATCHES, WORKLOADS

EVERY = 20
AFFECTED = 2  # The steps that a checkpoint's writing may overlap with.
FAULTS = [signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP]


def command_for(program: Path, workload: str, folder: Path, steps: int) -> list[object]:
    w = WORKLOADS[workload]
    w.write(folder, tied=False)
    command: list[object] = [program, "train", f"--model={folder}", f"--data={folder}/tokens.bin"]
    command += [f"--batch={w.batch}", f"--seq={w.seq}", f"--microbatches={MICROBATCHES}"]
    command += ["--dropout=0", "--stages=2", f"--steps={steps}", "--metrics=/dev/stdout"]
    return [*command, f"--out={folder}/run", f"--checkpoint-every={EVERY}"]


def print_stalls(durations: dict[int, float]) -> float:
    """Returns the median step."""
    after = {step for step in durations if step > EVERY and 1 <= step % EVERY <= AFFECTED}
    usual = statistics.median(took for step, took in durations.items() if step not in after)
    stall = sum(durations[step] - usual for step in after) / (len(after) / AFFECTED)
    print(f"a step takes {usual:.3f} s, and a checkpoint adds {stall:.3f} s")
    print(f"stalls, with one every {EVERY} steps: {stall / (EVERY * usual + stall):.1%}")
    return usual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=runs.HERE.parents[1] / "build/bin")
    parser.add_argument("--workload", choices=WORKLOADS, default="small")
    parser.add_argument("--checkpoints", type=int, default=3)
    args = parser.parse_args()

    calm_steps = args.checkpoints * EVERY + AFFECTED
    durations: dict[int, float] = {}
    usual, struck, newest = 0.0, None, 0
    with tempfile.TemporaryDirectory() as folder:
        command = command_for(args.bin / "troupe", args.workload, Path(folder), calm_steps + 5)
        for line, seconds, driver in runs.output_of(command):
            record = json.loads(line)
            step = record["step"]
            if struck and step <= newest:
                print(f"from {struck[0].name} to replaying: {seconds - usual - struck[1]:.2f} s")
                struck = None
            if step <= newest:
                continue
            newest, durations[step] = step, record["step_s"]
            if step == calm_steps:
                usual = print_stalls(durations)
            if not struck and 0 <= (index := step - calm_steps) < len(FAULTS):
                nodes = sorted(set(runs.peaks_of(driver)) - {driver})
                os.kill(nodes[index % len(nodes)], FAULTS[index])
                struck = FAULTS[index], seconds


if __name__ == "__main__":
    main()
