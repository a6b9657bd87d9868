"""The peer of benchmark.py: a Llama in plain PyTorch, which prints a JSON line after each step.

It uses autocast to bf16, PyTorch's fused attention with grouped heads, and fused AdamW. With
--compile, each block is compiled, and so is the head with its loss.
"""

from __future__ import annotations

import argparse
import json
import time

import torch
import torch.nn.functional as F
from llamas import LLAMAS, MICROBATCHES, ROPE_BASE, Llama
from torch import Tensor, nn


def base_weight(outputs: int, inputs: int, lora_rank: int) -> nn.Parameter:
    """Under LoRA it is frozen, in bf16."""
    values = torch.randn(outputs, inputs) * 0.02
    return nn.Parameter(values.bfloat16() if lora_rank else values, requires_grad=not lora_rank)


class Projection(nn.Module):
    def __init__(self, outputs: int, inputs: int, lora_rank: int) -> None:
        super().__init__()
        self.weight = base_weight(outputs, inputs, lora_rank)
        self.down = nn.Parameter(torch.randn(lora_rank, inputs) * 0.02) if lora_rank else None
        self.up = nn.Parameter(torch.zeros(outputs, lora_rank)) if lora_rank else None

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight)
        return y if self.down is None else y + F.linear(2 * F.linear(x, self.down), self.up)


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cosines + torch.cat([-second, first], dim=-1) * sines


class Block(nn.Module):
    def __init__(self, llama: Llama, lora_rank: int) -> None:
        super().__init__()
        self.head_width = llama.head_width
        self.norms = nn.ModuleList(nn.RMSNorm(llama.width, 1e-6) for _ in range(2))
        self.norms.requires_grad_(not lora_rank)
        self.q, self.k, self.v, self.o, self.gate, self.up, self.down = (
            Projection(*shape, lora_rank) for shape in llama.projections().values()
        )

    def forward(self, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        normed = self.norms[0](x).bfloat16()
        q, k, v = (
            project(normed).unflatten(2, (-1, self.head_width)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        q, k = rotate(q, cosines, sines), rotate(k, cosines, sines)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x).bfloat16()
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Head(nn.Module):
    def __init__(self, llama: Llama, lora_rank: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(llama.width, 1e-6).requires_grad_(not lora_rank)
        self.table = base_weight(llama.vocabulary, llama.width, lora_rank)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(self.norm(x), self.table)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=LLAMAS)
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    llama = LLAMAS[args.model]
    with torch.device(args.device):
        blocks = [Block(llama, args.lora_rank) for _ in range(llama.layers)]
        head = Head(llama, args.lora_rank)
        periods = ROPE_BASE ** (torch.arange(0, llama.head_width, 2) / llama.head_width)
        angles = (torch.arange(llama.length)[:, None] / periods).repeat(1, 2)
    cosines, sines = angles.cos().bfloat16(), angles.sin().bfloat16()
    modules = nn.ModuleList([*blocks, head])
    if args.compile:
        for module in modules:
            module.compile()
    trained = [parameter for parameter in modules.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-5, fused=True)

    for _ in range(args.steps):
        began = time.perf_counter()
        batch = torch.randint(llama.vocabulary, (MICROBATCHES, llama.rows, llama.length + 1))
        for tokens in batch.to(args.device):
            with torch.autocast(args.device, torch.bfloat16):
                x = F.embedding(tokens[:, :-1], head.table).float()
                for block in blocks:
                    x = block(x, cosines, sines)
                loss = head(x, tokens[:, 1:]) / MICROBATCHES
            loss.backward()
        nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        last_loss = loss.item() * MICROBATCHES  # On a GPU, this waits for the whole step.
        seconds = time.perf_counter() - began
        speed = llama.tokens_per_step / seconds
        print(json.dumps({"step_s": seconds, "tokens_per_s": speed, "loss": last_loss}), flush=True)


if __name__ == "__main__":
    main()
