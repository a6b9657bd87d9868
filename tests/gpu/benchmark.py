"""Trains a Llama on one GPU with Troupe, and with eager and compiled PyTorch, and prints rows of a
table.

All take the same shapes of random tokens in bf16, with AdamW and clipping. Trained weights are f32.
Under LoRA the frozen ones are bf16. The contenders take turns on the GPU, and share a time limit.
"""

from __future__ import annotations

import argparse
import array
import importlib.metadata
import importlib.util
import json
import math
import os
import random
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from llamas import LLAMAS, MICROBATCHES, Llama

WARMUP = 2
LORA_RANK = 8


def write_model(llama: Llama, folder: Path) -> None:
    """A folder as `transformers` saves it, with random weights in bf16, and tokens.bin."""
    (folder / "config.json").write_text(json.dumps(llama.config()))
    header, end = {}, 0
    for name, shape in llama.shapes().items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    rng = random.Random(0)
    # A bf16 is the upper half of an f32. The count is prime, so that no two rows are equal.
    noise = b"".join(struct.pack("<f", rng.gauss(0, 0.02))[2:] for _ in range(1_000_003))
    one = struct.pack("<f", 1)[2:]
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in llama.shapes().values():
            whole, rest = divmod(2 * math.prod(shape), len(noise))
            file.write(one * shape[0] if len(shape) == 1 else noise * whole + noise[:rest])
    ids = rng.choices(range(llama.vocabulary), k=16 * llama.tokens_per_step)
    kind = "I" if llama.vocabulary > 1 << 16 else "H"
    (folder / "tokens.bin").write_bytes(array.array(kind, ids).tobytes())


def tokens_per_second(
    command: Sequence[str], environment: Mapping[str, str], seconds: float
) -> float | str:
    """In the median step, or else why there is no figure."""
    try:
        run = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            text=True,
            timeout=max(seconds, 0),
            check=False,
        )
    except subprocess.TimeoutExpired:
        return "out of time"
    if run.returncode != 0:
        print(f"{' '.join(command)} failed:\n{run.stderr[-2000:]}", file=sys.stderr)
        return "FAILED"
    sys.stderr.writelines(f"{line}\n" for line in run.stderr.splitlines() if "slower" in line)
    records = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    speeds = [record["tokens_per_s"] for record in records if "step_s" in record]
    return float(statistics.median(speeds[WARMUP:]))


def command_for(contender: str, rank: int, folder: Path, args: argparse.Namespace) -> list[str]:
    llama = LLAMAS[args.model]
    steps = f"--steps={WARMUP + args.steps}"
    if contender != "Troupe":
        peer = str(Path(__file__).with_name("torch_llama_peer.py"))
        flags = [f"--lora-rank={rank}", f"--device={args.torch_device}", steps]
        compiling = ["--compile"] if contender == "compiled PyTorch" else []
        return [sys.executable, peer, args.model, *flags, *compiling]
    return [
        *(args.troupe, "train", f"--model={folder}", f"--data={folder}/tokens.bin", steps),
        *(f"--batch={llama.rows * MICROBATCHES}", f"--seq={llama.length}"),
        *(f"--microbatches={MICROBATCHES}", "--device=cuda", "--stages=1", "--precision=bf16"),
        *("--cache-size=0", "--backup-memory=0", "--sample=0", "--metrics=/dev/stdout"),
        *([f"--lora-rank={rank}"] if rank > 0 else []),
    ]


def cell(speed: float | str, troupe: float | str | None) -> str:
    if isinstance(speed, str):
        return speed
    ratio = f"; Troupe is {troupe / speed:.2f} times that" if isinstance(troupe, float) else ""
    return f"{speed:,.0f} tokens/s{ratio}"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="run", usage="run [PART...] [BENCHMARK FLAG...]; see run --help", allow_abbrev=False
    )
    parser.add_argument("--model", choices=LLAMAS, default="llama-1b")
    parser.add_argument("--steps", type=int, default=5, help="timed steps per run")
    parser.add_argument("--torch-device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--no-compile", action="store_true", help="leave out compiled PyTorch")
    parser.add_argument("--seconds", type=float, default=3600, help="the time limit")
    parser.add_argument("--troupe", required=True, help="the program")
    parser.add_argument("--libraries", default="", help="the program's LD_LIBRARY_PATH")
    parser.add_argument("--check-flags", action="store_true", help="only check the other flags")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be positive")
    if args.check_flags:
        return
    deadline = time.monotonic() + args.seconds
    has_torch = importlib.util.find_spec("torch") is not None
    peers = ["eager PyTorch"] + ([] if args.no_compile else ["compiled PyTorch"])
    if has_torch:
        print(f"PyTorch\t{importlib.metadata.version('torch')}, on {args.torch_device}")
    else:
        print("PyTorch\tmissing; set PEER_PYTHON to a Python that has it")

    contenders = ["Troupe", *(peers if has_torch else [])]
    jobs = {"whole": 0, "LoRA": LORA_RANK}
    speeds: dict[tuple[str, str], float | str] = {}
    with tempfile.TemporaryDirectory() as folder:
        write_model(LLAMAS[args.model], Path(folder))
        # Compiling is slowest, so it comes last.
        for contender in contenders:
            own = {"LD_LIBRARY_PATH": args.libraries} if contender == "Troupe" else {}
            for job, rank in jobs.items():
                command = command_for(contender, rank, Path(folder), args)
                # Only the last run may take all the time that is left.
                is_last = len(speeds) + 1 == len(jobs) * len(contenders)
                seconds = (deadline - time.monotonic()) / (1 if is_last else 2)
                speeds[job, contender] = tokens_per_second(command, os.environ | own, seconds)
    for job in jobs:
        for (of_job, contender), speed in speeds.items():
            if of_job == job:
                troupe = None if contender == "Troupe" else speeds[job, "Troupe"]
                print(f"{args.model}, {job}: {contender}\t{cell(speed, troupe)}")
    is_measured = all(isinstance(speeds[job, "Troupe"], float) for job in jobs)
    sys.exit("FAILED" in speeds.values() or not is_measured)


if __name__ == "__main__":
    main()
