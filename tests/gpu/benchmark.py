"""Trains GPT-2 on one GPU with Troupe and with PyTorch in turn, and prints their speeds.

Both take the same microbatches of random tokens, with AdamW, untied embeddings and no dropout.
fp32 is without TF32 for both. With several GPUs, Troupe then also runs a stage on each.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from compare import write_inputs
from torch_peer import Workload, build_units, loss_fn

WARMUP = 3
MICROBATCHES = 8
WORKLOADS = {
    "tiny": Workload(layers=2, width=32, heads=2, vocab=256, positions=16, seq=16, batch=8),
    "gpt2": Workload(
        layers=12, width=768, heads=12, vocab=50257, positions=1024, seq=1024, batch=32
    ),
}


def troupe_speed(args: argparse.Namespace, folder: Path, precision: str, stages: int) -> float:
    w = WORKLOADS[args.workload]
    metrics = folder / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    flags = {
        "model": folder,
        "data": folder / "tokens.bin",
        "metrics": metrics,
        "device": "cuda",
        "precision": precision,
        "stages": stages,
        "microbatches": MICROBATCHES,
        "batch": w.batch,
        "seq": w.seq,
        "dropout": 0,
        "steps": WARMUP + args.steps,
    }
    command = [args.troupe, "train", *(f"--{name}={value}" for name, value in flags.items())]
    environment = os.environ | ({"LD_LIBRARY_PATH": args.libraries} if args.libraries else {})
    result = subprocess.run(command, check=False, capture_output=True, text=True, env=environment)
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    speeds = [float(record["tokens_per_s"]) for record in records if "tokens_per_s" in record]
    return statistics.median(speeds[WARMUP:])


def torch_speed(args: argparse.Namespace, precision: str) -> float:
    w = WORKLOADS[args.workload]
    model = build_units(w, 0, 2 * w.layers + 2).to(args.torch_device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    seconds = []
    for _ in range(WARMUP + args.steps):
        start = time.monotonic()
        batch = torch.randint(w.vocab, (w.batch, w.seq + 1)).to(args.torch_device)
        for tokens in batch.chunk(MICROBATCHES):
            with torch.autocast(args.torch_device, torch.bfloat16, enabled=precision == "bf16"):
                loss = loss_fn(model(tokens[:, :-1]), tokens[:, 1:]) / MICROBATCHES
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for the whole step, which is on the same stream.
        seconds.append(time.monotonic() - start)
    return float(w.batch * w.seq / statistics.median(seconds[WARMUP:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--steps", type=int, default=10, help="timed steps per run")
    parser.add_argument("--torch-device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--troupe", required=True, help="the program")
    parser.add_argument("--libraries", help="the program's LD_LIBRARY_PATH")
    args = parser.parse_args()
    if args.torch_device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"PyTorch {torch.__version__} finds no GPU; use a build of it for CUDA")

    peer_device = torch.cuda.get_device_name() if args.torch_device == "cuda" else "the CPU"
    print(f"{args.workload}, beside PyTorch {torch.__version__} on {peer_device}")
    with tempfile.TemporaryDirectory() as name:
        write_inputs(WORKLOADS[args.workload], Path(name))
        for precision in ("fp32", "bf16"):
            peer = torch_speed(args, precision)
            torch.cuda.empty_cache()
            print(f"{precision}  PyTorch, 1 device {peer:10.0f} tokens/s")
            for stages in sorted({1, max(1, torch.cuda.device_count())}):
                speed = troupe_speed(args, Path(name), precision, stages)
                contender = f"Troupe, {stages} stage{'s' if stages > 1 else ''}"
                print(f"{precision}  {contender:<17} {speed:10.0f} tokens/s  {speed / peer:.2f}x")


if __name__ == "__main__":
    main()
