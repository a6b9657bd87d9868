"""How much less each process needs when a large model is split into four stages."""

from __future__ import annotations

import contextlib
import re
import subprocess
import time
from pathlib import Path

import torch
from common import command, expect
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

MOST = 0.45

# The shapes of SmolLM2-360M and of GPT-2 medium.
CONFIGS = {
    "Llama": LlamaConfig(
        vocab_size=49152,
        hidden_size=960,
        intermediate_size=2560,
        num_hidden_layers=32,
        num_attention_heads=15,
        num_key_value_heads=5,
        tie_word_embeddings=True,
    ),
    "GPT-2": GPT2Config(n_embd=1024, n_layer=24, n_head=16),
}


def peaks(words: list[str]) -> list[int]:
    """The most resident memory, in MiB, of the driver and then of each node."""
    seen: dict[int, int] = {}
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with contextlib.suppress(OSError):  # A process may end at any time.
                lists = Path(f"/proc/{driver.pid}/task").glob("*/children")
                nodes = [int(pid) for path in lists for pid in path.read_text().split()]
                for pid in (driver.pid, *nodes):
                    if found := re.search(
                        r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()
                    ):
                        seen[pid] = int(found[1]) // 1024
            time.sleep(0.02)
    if driver.returncode != 0:
        raise subprocess.CalledProcessError(driver.returncode, words)
    return list(seen.values())


def check(prose: str, scratch: Path) -> None:
    model, data = scratch / "large", scratch / "prose.txt"
    data.write_text(prose[:600])
    for name, config in CONFIGS.items():
        large = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        large.save_pretrained(model / name, max_shard_size="300MB")
        size = f"{name} of {large.num_parameters() / 1e6:.0f}M"
        del large
        for line, flags in (
            (
                "train --steps 2 --batch 4 --microbatches 4 --seq 64 --byte-tokens --overwrite",
                {"out": model / "out"},
            ),
            ("eval --seq 64 --byte-tokens", {}),
        ):
            one, four = (
                peaks(command(line, model=model / name, data=data, stages=stages, **flags))
                for stages in (1, 4)
            )
            share = max(four) / max(one)
            claim = f"{size}, {line.split()[0]}: {share:.0%}, with {four} MiB against {one}"
            expect(len(four) == 5 and share <= MOST, claim)
