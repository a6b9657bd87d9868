"""Trains one workload with Troupe and with PyTorch in turn, and prints the ratio of their speeds.

    python3 apps/bench/compare.py --workload small --schedules 1f1b auto

Both use two one-thread stages in two processes, 8 microbatches, fp32, random tokens, untied
embeddings and no dropout. The Python that runs this must have PyTorch.
"""

from __future__ import annotations

import argparse
import array
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from torch_peer import WORKLOADS, Workload

HERE = Path(__file__).resolve().parent
WARMUP = 2


def write_inputs(w: Workload, folder: Path) -> None:
    config = {
        "model_type": "gpt2",
        "n_layer": w.layers,
        "n_embd": w.width,
        "n_head": w.heads,
        "vocab_size": w.vocab,
        "n_positions": w.positions,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    ids = random.Random(0).choices(range(w.vocab), k=64 * w.batch * w.seq)
    (folder / "tokens.bin").write_bytes(array.array("H", ids).tobytes())


def troupe_speed(args: argparse.Namespace, folder: Path, schedule: str) -> float:
    w = WORKLOADS[args.workload]
    metrics = folder / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    flags = {
        "model": folder,
        "data": folder / "tokens.bin",
        "metrics": metrics,
        "schedule": schedule,
        "stages": 2,
        "threads": 1,
        "microbatches": 8,
        "batch": w.batch,
        "seq": w.seq,
        "dropout": 0,
        "steps": WARMUP + args.steps,
    }
    command = [args.troupe, "train", *(f"--{name}={value}" for name, value in flags.items())]
    subprocess.run(command, check=True, capture_output=True)
    steps = metrics.read_text().splitlines()[WARMUP:]
    return statistics.median(float(json.loads(line)["tokens_per_s"]) for line in steps)


def torch_speed(args: argparse.Namespace) -> float:
    command = [
        sys.executable,
        str(HERE / "torch_peer.py"),
        "pipe",
        "--schedule=1f1b",
        "--keep-heap",
    ]
    command += [f"--workload={args.workload}", f"--steps={args.steps}", f"--warmup={WARMUP}"]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    return float(json.loads(result.stdout)["tokens_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="small")
    parser.add_argument("--schedules", nargs="+", default=["1f1b", "auto"], help="Troupe's")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender")
    parser.add_argument("--steps", type=int, default=5, help="timed steps per run")
    parser.add_argument("--troupe", default=str(HERE.parents[1] / "build/bin/troupe"))
    args = parser.parse_args()

    peer = "PyTorch 1f1b"
    speeds: dict[str, list[float]] = {peer: []}
    with tempfile.TemporaryDirectory() as name:
        write_inputs(WORKLOADS[args.workload], Path(name))
        for _ in range(args.rounds):  # In turn, so that a noisy spell hits every contender.
            speeds[peer].append(torch_speed(args))
            for schedule in args.schedules:
                speed = troupe_speed(args, Path(name), schedule)
                speeds.setdefault(f"Troupe {schedule}", []).append(speed)

    for contender, runs in speeds.items():
        median = statistics.median(runs)
        ratio = median / statistics.median(speeds[peer])
        spread = f"{min(runs):.0f} to {max(runs):.0f}"
        print(f"{contender:<20} {median:7.0f} tokens/s  ({spread})  {ratio:.2f}x")


if __name__ == "__main__":
    main()
