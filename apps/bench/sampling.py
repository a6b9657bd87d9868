"""Timing for the peers of the RPC and actor benchmarks."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable


def sample(call: Callable[[], object], count: int) -> list[float]:
    """Sorted durations of `count` calls in seconds, after a tenth as many untimed ones."""
    for _ in range(max(1, count // 10)):
        call()
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return sorted(times)


def latency(times: list[float]) -> dict[str, float]:
    return {
        "median": round(statistics.median(times) * 1e6, 1),
        "p99": round(times[int(0.99 * len(times))] * 1e6, 1),
    }
