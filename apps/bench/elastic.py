"""What failures, a slow node, slow links and many nodes cost a run.

Each disturbed run must end with the weights of an undisturbed one.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chat
import runs
from network import Network
from nodes import Node, Start, Training, flag_for, on_loopback, start_here
from runs import WARMUP, Command

CHAT_BATCHES = {"chat": chat.BATCH, "short-chat": 4}
FAILING_JOBS = [("small", 22, 1), ("small", 16, 2), ("short-chat", 10, 1)]  # Steps and replicas.


@contextlib.contextmanager
def trainings(program: Path, workload: str, steps: int) -> Iterator[Callable[..., Training]]:
    """Yields what makes a `Training` of so many timed steps, from further flags."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if workload in CHAT_BATCHES:
            both = chat.commands(program, None, steps, batch=CHAT_BATCHES[workload])
            command = stack.enter_context(both)[0]
        else:
            command = runs.troupe_command(program, workload, steps, [], folder)

        def make(*flags: str, start: Start = start_here) -> Training:
            return Training([*command, *flags], Path(tempfile.mkdtemp(dir=folder)), start)

        yield make


def kill_nodes(run: Training, nodes: list[Node], every: int) -> None:
    """Kills one node after another in the middle of a step, and restarts it a step later."""
    deaths: list[float] = []
    for step in run.steps(flag_for(nodes)):
        victim = nodes[step // every % len(nodes)]
        if step % every == every - 3:
            time.sleep(run.records[step]["step_s"] / 2)
            deaths.append(time.monotonic())
            victim.kill()
        elif step % every == every - 2:
            victim.start()
    starts = [when for when, _ in run.said("going on from")]
    waits = [min(when for when in starts if when > death) - death for death in deaths]
    times = ", ".join(f"{wait:.2f}" for wait in waits)
    print(f"  {len(deaths)} nodes killed: {run.repeated} steps replayed; under way after {times} s")


def failures(program: Path) -> None:
    for workload, steps, replicas in FAILING_JOBS:
        print(f"{workload}, with {replicas} replicas of {2 // replicas} stages")
        with trainings(program, workload, steps) as make, on_loopback(program, 2) as nodes:
            calm, struck, orphaned = (make(f"--replicas={replicas}") for _ in range(3))
            calm.run(flag_for(nodes))
            kill_nodes(struck, nodes, every=6)
            struck.expect_weights_of(calm)

            for step in orphaned.steps(flag_for(nodes)):
                if step == steps - 2:
                    time.sleep(orphaned.records[step]["step_s"] / 2)
                    orphaned.driver.kill()
            orphaned.run(flag_for(nodes), "--resume").expect_weights_of(calm)
            print(f"  the driver killed: {orphaned.repeated} steps replayed")


@contextlib.contextmanager
def held_to_a_third(node: Node) -> Iterator[None]:
    """Two busy loops share its core."""
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            loop = start_here([*node.on_core, "sh", "-c", "while :; do :; done"])
            stack.callback(stack.enter_context(loop).kill)
        yield


def summed_speed(make: Callable[..., Training], nodes: list[Node]) -> float:
    """Steps per second, when each node trains the whole model by itself."""

    def speed_of(node: Node, steps: int) -> float:
        return (steps - 1) / make(f"--steps={steps}").run(flag_for([node])).seconds(after=1)

    with held_to_a_third(nodes[1]), ThreadPoolExecutor() as pool:
        return sum(pool.map(speed_of, nodes, (9, 3)))


def slow_node(program: Path) -> None:
    slow_from, settled, steps = 5, 10, 26
    with trainings(program, "small", steps - WARMUP) as make, on_loopback(program, 2) as nodes:
        calm, slowed = make().run(flag_for(nodes)), make()
        before = summed_speed(make, nodes)
        with contextlib.ExitStack() as stack:
            for step in slowed.steps(flag_for(nodes)):
                if step == slow_from:
                    stack.enter_context(held_to_a_third(nodes[1]))
        after = summed_speed(make, nodes)
        slowed.expect_weights_of(calm)
    for when, line in slowed.said("layers"):
        print(f"{max(when - slowed.ends[slow_from], 0):5.1f} s  {line}")
    speed = (steps - settled) / slowed.seconds(after=settled)
    print(f"steps/s from step {settled} on: {speed:.3f}; summed: {before:.3f}, then {after:.3f}")
    print(f"the job has {2 * speed / (before + after):.0%} of the two nodes' summed speed")


def churn(program: Path) -> None:
    """Kills the two nodes in turn, one every 30 s, and restarts each at once.

    A death costs the part of a step that was done, so the result depends on a step's length.
    """
    with trainings(program, "short-chat", 34) as make, on_loopback(program, 2) as nodes:
        calm, struck = make().run(flag_for(nodes)), make()
        has_ended = threading.Event()

        def strike() -> None:
            pause = 15
            while not has_ended.wait(pause):
                pause = 30
                nodes.reverse()
                nodes[0].kill()
                nodes[0].start()

        striker = threading.Thread(target=strike)
        try:
            for step in struck.steps(flag_for(nodes)):
                if step == WARMUP:
                    striker.start()
        finally:
            has_ended.set()
        striker.join()
        struck.expect_weights_of(calm)
    print(f"an undisturbed step takes {calm.seconds() / (len(calm.ends) - WARMUP):.1f} s")
    print(f"{len(struck.said('is lost'))} deaths in {struck.seconds():.0f} s", end="; ")
    print(f"{struck.repeated} steps replayed; {calm.seconds() / struck.seconds():.0%} of the speed")


def slow_links(program: Path) -> None:
    """The driver and two nodes on three hosts, against two local stages. The runs alternate."""
    with contextlib.ExitStack() as stack:
        make = stack.enter_context(trainings(program, "chat", 4))
        network = stack.enter_context(contextlib.closing(Network(100e6, delay=0.02)))
        nodes = []
        for index, host in enumerate(("10.0.0.1", "10.0.0.2")):
            node = Node(program, index, f"{host}:7001", functools.partial(network.start, host))
            nodes.append(stack.enter_context(contextlib.closing(node)))
        for job in (1, 2):
            local = make().run()
            desk = functools.partial(start_offline, network, f"10.0.0.1{job}")
            remote = make(start=desk).run(flag_for(nodes))
            remote.expect_weights_of(local)
            print(f"job {job}: {local.seconds() / 4:.1f} s a step locally", end="; ")
            print(f"{local.seconds() / remote.seconds():.0%} of that speed")
            for words in ("have their weights", "layers", "limited by"):
                print(*(f"  {line}" for _, line in remote.said(words)), sep="\n")


def start_offline(network: Network, host: str, command: Command) -> subprocess.Popen[str]:
    return network.start(host, ["env", "HF_HUB_OFFLINE=1", *command])


def driver_totals(program: Path, nodes: list[Node], driver: int) -> tuple[float, int]:
    """Its seconds of processor time, and its bytes in both directions."""
    fields = Path(f"/proc/{driver}/stat").read_text().rpartition(")")[2].split()
    status = json.loads(subprocess.check_output([program, "status", "--json", flag_for(nodes)]))
    links = [link for node in status["nodes"] for link in node["links"]]
    own = [link for link in links if link["peer"].endswith(f"(process {driver})")]
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds, sum(link["sent_bytes"] + link["received_bytes"] for link in own)


def scale(program: Path) -> None:
    """One pipeline of a deep and narrow model. A run's totals are read while its driver lives."""
    print("nodes  a step's seconds  the driver's ms  and KiB")
    with trainings(program, "deep", 10**6) as make:
        for count in (4, 16, 64):
            with on_loopback(program, count) as nodes:
                run = make("--checkpoint-every=1000000")
                totals = []
                for step in run.steps(flag_for(nodes)):
                    if step in (10, 210):
                        totals.append(driver_totals(program, nodes, run.driver.pid))
                    if step == 210:
                        run.driver.kill()
            seconds, traffic = ((last - first) / 200 for first, last in zip(*totals, strict=True))
            usual = statistics.median(record["step_s"] for record in run.records.values())
            print(f"{count:<7}{usual:<18.3f}{1000 * seconds:<17.1f}{traffic / 1024:.0f}")


COMPARISONS: dict[str, Callable[[Path], None]] = {
    "failures": failures,
    "slow-node": slow_node,
    "churn": churn,
    "slow-links": slow_links,
    "scale": scale,
}
