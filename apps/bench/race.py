"""Runs contenders in turn, so that a noisy spell hits them all, and prints their medians."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from runs import Run


@dataclass
class Contender:
    name: str
    run: Callable[[], Run]
    flags: Sequence[str] = ()
    runs: list[Run] = field(default_factory=list)

    def speed(self) -> float:
        return statistics.median(run.speed for run in self.runs)

    def peak_mib(self) -> float:
        return statistics.median(run.peak_mib for run in self.runs)


def best_two(contenders: Iterable[Contender]) -> list[Contender]:
    return sorted(contenders, key=Contender.speed, reverse=True)[:2]


def race(groups: Sequence[Sequence[Contender]], rounds: int) -> None:
    """Everyone runs in the first round, each group's best two in the second, and then its best."""
    for number in range(rounds):
        for group in groups:
            left = list(group)
            if number > 0:
                left = best_two(group)[: 2 if number == 1 else 1]
            for contender in left:
                contender.runs.append(contender.run())
                speed = contender.runs[-1].speed
                print(f"round {number + 1}: {contender.name}: {speed:.0f}", file=sys.stderr)


def spread(values: Sequence[float], form: str) -> str:
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


def print_table(contenders: Sequence[Contender], unit: str) -> None:
    """Ratios are of the first contender to each."""
    print(f"{'':<44}{'runs':>4}  {unit:<24}{'ratio':>5}{'MiB':>7}")
    for contender in contenders:
        speeds = spread([run.speed for run in contender.runs], ".0f")
        ratio = contenders[0].speed() / contender.speed()
        peak = f"{contender.peak_mib():.0f}" if contender.peak_mib() else "-"
        row = f"{contender.name:<44}{len(contender.runs):>4}  {speeds:<24}{ratio:>5.2f}"
        print(f"{row}{peak:>7}")
