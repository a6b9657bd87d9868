"""Runs `troupe bench rpc` or `actors` and their peers in turn, and prints each figure's ratio.

    python3 apps/bench/compare_rpc.py --rounds 5
    python3 apps/bench/compare_rpc.py --rounds 5 actors

All have their default transports. The Python that runs this must have PyTorch, and for `actors`
Ray too.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
FIGURES = {
    "rpc": (
        "sync_add_us",
        "autograd_add_us",
        "async_noop_calls_per_s",
        "echo_1mib_gb_per_s",
        "echo_16mib_gb_per_s",
    ),
    "actors": ("ask_us", "asks_per_s"),
}
# A network namespace that has nothing but loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"]


def measure(command: list[str], keys: tuple[str, ...]) -> dict[str, float]:
    output = subprocess.run(command, check=True, capture_output=True).stdout
    result = json.loads(output.splitlines()[-1])
    return {key: result[key]["median"] if key.endswith("_us") else result[key] for key in keys}


def summary(values: list[float]) -> str:
    return f"{statistics.median(values):g} ({min(values):g} to {max(values):g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=FIGURES, default="rpc")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender")
    parser.add_argument("--troupe", default=str(HERE.parents[1] / "build/bin/troupe"))
    args = parser.parse_args()

    keys = FIGURES[args.what]
    peers = {"PyTorch": [sys.executable, str(HERE / "torch_rpc_peer.py"), "--transport=default"]}
    if args.what == "actors":
        peers["Ray"] = [*ISOLATED, sys.executable, str(HERE / "ray_peer.py")]
    commands = peers | {"Troupe": [args.troupe, "bench", args.what, "--json"]}
    rounds = [
        {name: measure(command, keys) for name, command in commands.items()}
        for _ in range(args.rounds)
    ]

    for peer in peers:
        print(f"{'':<24}{peer:<28}{'Troupe':<28}Ratio")
        for key in keys:
            theirs, ours = ([runs[side][key] for runs in rounds] for side in (peer, "Troupe"))
            ratio = statistics.median(ours) / statistics.median(theirs)
            print(f"{key:<24}{summary(theirs):<28}{summary(ours):<28}{ratio:.2f}")


if __name__ == "__main__":
    main()
