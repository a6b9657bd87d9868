"""The language models that Troupe and PyTorch both train. This file does not need PyTorch."""

from __future__ import annotations

import array
import json
import random
from dataclasses import dataclass
from pathlib import Path

MICROBATCHES = 8


@dataclass(frozen=True)
class Workload:
    """A GPT-2 without dropout, and the shape of its batches of random tokens."""

    layers: int
    width: int
    heads: int
    vocab: int
    positions: int
    seq: int
    batch: int

    def unit_flops(self) -> list[int]:
        """Training FLOPs per token of each unit; attention counts its causal half only."""
        d = self.width
        attention, mlp = 24 * d * d + 6 * self.seq * d, 48 * d * d
        return [0, *[attention, mlp] * self.layers, 6 * d * self.vocab]

    def write(self, folder: Path, tied: bool) -> None:
        """Writes config.json and tokens.bin, for `troupe train`."""
        config = {
            "model_type": "gpt2",
            "n_layer": self.layers,
            "n_embd": self.width,
            "n_head": self.heads,
            "vocab_size": self.vocab,
            "n_positions": self.positions,
            "tie_word_embeddings": tied,
        }
        (folder / "config.json").write_text(json.dumps(config))
        ids = random.Random(0).choices(range(self.vocab), k=32 * self.batch * self.seq)
        (folder / "tokens.bin").write_bytes(array.array("H", ids).tobytes())


WORKLOADS = {
    "tiny": Workload(layers=2, width=32, heads=2, vocab=256, positions=16, seq=16, batch=8),
    "deep": Workload(layers=64, width=16, heads=2, vocab=256, positions=16, seq=16, batch=8),
    "small": Workload(layers=8, width=384, heads=6, vocab=8192, positions=128, seq=128, batch=16),
    "long": Workload(layers=8, width=384, heads=6, vocab=8192, positions=1024, seq=1024, batch=8),
    "small-x10": Workload(
        layers=8, width=384, heads=6, vocab=8192, positions=1280, seq=1280, batch=16
    ),
    "gpt2": Workload(layers=12, width=768, heads=12, vocab=50257, positions=1024, seq=128, batch=8),
}
