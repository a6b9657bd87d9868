"""A Ray actor's round trips and bursts, as `troupe bench actors` times them; prints one JSON line.

Ray listens on every interface, so compare_rpc.py runs this in a network namespace of its own.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile

from sampling import latency, sample


class Counter:
    def __init__(self) -> None:
        self.count = 0

    def increment(self, by: int) -> int:
        self.count += by
        return self.count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=2000, help="samples of the round trip")
    parser.add_argument("--burst", type=int, default=1000, help="asynchronous messages per burst")
    args = parser.parse_args()

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray  # It reads that variable when it is imported.

    with tempfile.TemporaryDirectory() as folder:
        ray.init(
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=256 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        # Recording task events for the dashboard would only slow Ray down.
        counter = ray.remote(enable_task_events=False)(Counter).remote()

        def asks() -> None:
            ray.get([counter.increment.remote(1) for _ in range(args.burst)])

        trips = sample(lambda: ray.get(counter.increment.remote(1)), args.calls)
        figures = {
            "ray": ray.__version__,
            "ask_us": latency(trips),
            "asks_per_s": round(args.burst / statistics.median(sample(asks, 9))),
        }
        ray.shutdown()
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
