"""Hosts in network namespaces, whose links have a rate and a delay.

Not every kernel has netem, so each host's packets pass through a TUN device to a thread that holds
them back. TCP runs from end to end, with its real windows and losses.

As a program, this file is the first thing that runs on a host: CHANNEL ADDRESS COMMAND...
"""

from __future__ import annotations

import contextlib
import fcntl
import heapq
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time

from nodes import start_here
from runs import Command, RunError

MTU = 9000  # Smaller packets would take a noticeable share of two cores from the job.
LONGEST_QUEUE = 0.1  # Seconds. A packet that would wait longer is dropped.


class Network:
    """Each host sends at `bits_per_second`, and a packet then takes `delay` seconds to arrive."""

    def __init__(self, bits_per_second: float, delay: float) -> None:
        self.rate, self.delay = bits_per_second / 8, delay
        self.devices: dict[bytes, int] = {}  # By packed address.
        self.is_closed = False
        self.thread = threading.Thread(target=self.carry)
        self.thread.start()

    def start(self, address: str, command: Command) -> subprocess.Popen[str]:
        """Runs the command on a new host."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                host = ["unshare", "--map-root-user", "--net", sys.executable, __file__]
                channel = theirs.fileno()
                process = start_here([*host, channel, address, *command], (channel,))
            if not (devices := socket.recv_fds(ours, 1, 1)[1]):
                raise RunError(f"cannot make a host with a TUN device: {process.communicate()[0]}")
        self.devices = self.devices | {socket.inet_aton(address): devices[0]}
        return process

    def carry(self) -> None:
        free_at: dict[int, float] = {}
        in_flight: list[tuple[float, bytes]] = []
        while not self.is_closed:
            wait = max(in_flight[0][0] - time.monotonic(), 0.001) if in_flight else 0.05
            for device in select.select(self.devices.values(), [], [], wait)[0]:
                packet, now = os.read(device, MTU), time.monotonic()
                sent = max(free_at.get(device, 0), now) + len(packet) / self.rate
                if sent - now <= LONGEST_QUEUE:
                    free_at[device] = sent
                    heapq.heappush(in_flight, (sent + self.delay, packet))
            while in_flight and in_flight[0][0] <= time.monotonic():
                packet = heapq.heappop(in_flight)[1]
                with contextlib.suppress(KeyError):
                    os.write(self.devices[packet[16:20]], packet)

    def close(self) -> None:
        self.is_closed = True
        self.thread.join()
        for device in self.devices.values():
            os.close(device)


def become_host(channel: int, address: str, command: list[str]) -> None:
    set_interface, tun_without_header = 0x400454CA, 0x1001
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, set_interface, struct.pack("16sH", b"eth0", tun_without_header))
    script = f"address add {address}/24 dev eth0\nlink set eth0 mtu {MTU} up\nlink set lo up\n"
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)
    with socket.socket(fileno=channel) as parent:
        socket.send_fds(parent, [b"."], [device])
    os.execvp(command[0], command)


if __name__ == "__main__":
    become_host(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
