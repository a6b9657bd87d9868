"""Runs `troupe bench rpc` and PyTorch's RPC in turn, and prints the ratio of each figure.

    python3 apps/bench/compare_rpc.py --rounds 5

Both have their default transports. The Python that runs this must have PyTorch.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
FIGURES = (
    "sync_add_us",
    "autograd_add_us",
    "async_noop_calls_per_s",
    "echo_1mib_gb_per_s",
    "echo_16mib_gb_per_s",
)


def measure(command: list[str]) -> dict[str, float]:
    result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return {key: result[key]["median"] if key.endswith("_us") else result[key] for key in FIGURES}


def summary(values: list[float]) -> str:
    return f"{statistics.median(values):g} ({min(values):g} to {max(values):g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender")
    parser.add_argument("--troupe", default=str(HERE.parents[1] / "build/bin/troupe"))
    args = parser.parse_args()

    peer = [sys.executable, str(HERE / "torch_rpc_peer.py"), "--transport=default"]
    own = [args.troupe, "bench", "rpc", "--json"]
    rounds = [(measure(peer), measure(own)) for _ in range(args.rounds)]

    print(f"{'':<24}{'PyTorch':<28}{'Troupe':<28}Ratio")
    for key in FIGURES:
        theirs, ours = ([runs[side][key] for runs in rounds] for side in (0, 1))
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"{key:<24}{summary(theirs):<28}{summary(ours):<28}{ratio:.2f}")


if __name__ == "__main__":
    main()
