"""Each process's peak resident memory in `troupe train`, beside what `troupe plan` predicts.

    python3 apps/bench/memory.py build/bin/troupe 1b --lora-rank 16 --batch 4 --seq 128 --stages 2

The model has a published shape and random bf16 weights. Flags that this script does not know go to
both commands.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import random
import re
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

MIB = 1 << 20


@dataclass(frozen=True)
class Llama:
    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: int
    key_value_heads: int
    tied: bool

    def tensors(self) -> dict[str, list[int]]:
        width, keys = self.width, self.width // self.heads * self.key_value_heads
        block = {
            "input_layernorm": [width],
            "self_attn.q_proj": [width, width],
            "self_attn.k_proj": [keys, width],
            "self_attn.v_proj": [keys, width],
            "self_attn.o_proj": [width, width],
            "post_attention_layernorm": [width],
            "mlp.gate_proj": [self.inner, width],
            "mlp.up_proj": [self.inner, width],
            "mlp.down_proj": [width, self.inner],
        }
        shapes = {"model.embed_tokens": [self.vocabulary, width], "model.norm": [width]}
        if not self.tied:
            shapes["lm_head"] = [self.vocabulary, width]
        for layer in range(self.layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def write(self, folder: Path) -> None:
        """The weights repeat after a prime number of them, so rows differ all the same."""
        draw = random.Random(0)
        period = b"".join(struct.pack("<f", draw.gauss(0, 0.02))[2:] for _ in range(1_000_003))
        header, end = {}, 0
        for name, shape in self.tensors().items():
            begin, end = end, end + 2 * math.prod(shape)
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
        text = json.dumps(header).encode()
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "model.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for written in range(0, end, len(period)):
                file.write(period[: end - written])
        config = {
            "model_type": "llama",
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_value_heads,
            "tie_word_embeddings": self.tied,
            "troupe_byte_tokens": True,
        }
        (folder / "config.json").write_text(json.dumps(config))


# SmolLM2-135M, SmolLM2-360M, Llama-3.2-1B and Llama-3.1-8B.
SHAPES = {
    "135m": Llama(49152, 576, 1536, 30, 9, 3, tied=True),
    "360m": Llama(49152, 960, 2560, 32, 15, 5, tied=True),
    "1b": Llama(128256, 2048, 8192, 16, 32, 8, tied=True),
    "8b": Llama(128256, 4096, 14336, 32, 32, 8, tied=False),
}


@dataclass
class Usage:
    """In MiB. Processes peak at different times, so `at_once` is less than the sum of `peaks`."""

    peaks: dict[int, float] = field(default_factory=dict)  # By process id.
    written: dict[int, float] = field(default_factory=dict)
    at_once: float = 0

    def sample(self, driver: int) -> None:
        resident = 0.0
        with contextlib.suppress(OSError, KeyError):  # A process may end at any time.
            lists = Path(f"/proc/{driver}/task").glob("*/children")
            for pid in (driver, *(int(pid) for path in lists for pid in path.read_text().split())):
                text = "".join(Path(f"/proc/{pid}/{name}").read_text() for name in ("status", "io"))
                numbers = {key: int(value) for key, value in re.findall(r"(\w+):\s+(\d+)", text)}
                self.peaks[pid] = numbers["VmHWM"] / 1024
                self.written[pid] = numbers["write_bytes"] / MIB
                resident += numbers["VmRSS"] / 1024
        self.at_once = max(self.at_once, resident)


def measure(command: list[str]) -> dict[str, float]:
    """The peaks by process, and the run's totals."""
    usage = Usage()
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=log, stderr=log) as driver:
            while driver.poll() is None:
                usage.sample(driver.pid)
                time.sleep(0.02)
        log.seek(0)
        text = log.read()
    print(text, file=sys.stderr)
    if driver.returncode != 0:
        sys.exit(driver.returncode)
    stages = re.findall(r"(stage \d+) is on .*process (\d+)", text)
    return {name: usage.peaks[int(pid)] for name, pid in stages} | {
        "driver": usage.peaks[driver.pid],
        "sum of peaks": sum(usage.peaks.values()),
        "most at once": usage.at_once,
        "written": usage.written[driver.pid],
    }


def predict(command: list[str]) -> dict[str, int]:
    table = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = re.findall(r"^ *(\d+|driver) .*?(\d+) MiB", table, re.MULTILINE)
    return {f"stage {name}" if name.isdigit() else name: int(mib) for name, mib in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("troupe", help="the program")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models between runs")
    parser.add_argument("--no-plan", action="store_true", help="only measure")
    arguments, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        model = (arguments.keep or scratch) / arguments.shape
        if not (model / "config.json").exists():
            SHAPES[arguments.shape].write(model)
        file_mib = (model / "model.safetensors").stat().st_size / MIB
        flags = ["--model", str(model), "--steps", "2", "--out", str(scratch / "out"), *flags]
        predicted = {} if arguments.no_plan else predict([arguments.troupe, "plan", *flags])
        measured = measure([arguments.troupe, "train", *flags])

    print(f"{'':<12}  {'MiB':>6}  {'of file':>7}  {'planned':>7}")
    for name, mib in measured.items():
        plan = (
            f"{predicted[name]:>7}  {predicted[name] / mib - 1:+.0%}" if name in predicted else ""
        )
        print(f"{name:<12}  {mib:>6.0f}  {mib / file_mib:>7.2f}  {plan}")


if __name__ == "__main__":
    main()
