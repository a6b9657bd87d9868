"""Trains GPT-2 on one GPU with Troupe and with PyTorch in turn, and prints their speeds.

Both take the same microbatches of random tokens, with AdamW, untied embeddings and no dropout.
fp32 is without TF32 for both. With several GPUs, Troupe then also runs a stage on each.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import torch
from runs import RunError, run_torch, run_troupe
from workloads import WORKLOADS


def compare(args: argparse.Namespace, precision: str) -> None:
    flags = [f"--device={args.torch_device}", f"--precision={precision}", "--clip=1"]
    peer = run_torch(args.workload, args.steps, ["single", *flags]).speed
    print(f"{precision}  PyTorch, 1 device {peer:10.0f} tokens/s")

    environment = os.environ | ({"LD_LIBRARY_PATH": args.libraries} if args.libraries else {})
    for stages in sorted({1, max(1, torch.cuda.device_count())}):
        flags = ["--device=cuda", f"--precision={precision}", f"--stages={stages}"]
        run = run_troupe(args.troupe, args.workload, args.steps, flags, environment=environment)
        contender = f"Troupe, {stages} stage{'s' if stages > 1 else ''}"
        print(f"{precision}  {contender:<17} {run.speed:10.0f} tokens/s  {run.speed / peer:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2-gpu")
    parser.add_argument("--steps", type=int, default=10, help="timed steps per run")
    parser.add_argument("--torch-device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--troupe", type=Path, required=True, help="the program")
    parser.add_argument("--libraries", help="the program's LD_LIBRARY_PATH")
    args = parser.parse_args()
    if args.torch_device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"PyTorch {torch.__version__} finds no GPU; use a build of it for CUDA")

    peer_device = torch.cuda.get_device_name() if args.torch_device == "cuda" else "the CPU"
    print(f"{args.workload}, beside PyTorch {torch.__version__} on {peer_device}")
    try:
        for precision in ("fp32", "bf16"):
            compare(args, precision)
    except RunError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
