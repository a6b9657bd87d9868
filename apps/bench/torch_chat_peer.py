"""LoRA on chats with `transformers` and PEFT: the peer of `troupe train --lora-rank`.

It prints a JSON line after each step. `padded` pads each batch to its longest chat, as trainers do
by default. `lean` is the fastest way that we found: one chat at a time, so without padding, and
logits only where there is a label. `packed` puts all the chats end to end instead, which gives an
expert more tokens at a time. All take the chats in order.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100
Sample = tuple[torch.Tensor, torch.Tensor]


def encode(tokenizer: Any, messages: list[dict[str, str]]) -> Sample:
    """Ids, and labels that cover the last answer and the token that ends it."""

    def ids(turns: list[dict[str, str]], **options: bool) -> list[int]:
        text = tokenizer.apply_chat_template(turns, tokenize=False, **options)
        return list(tokenizer(text, add_special_tokens=False).input_ids)

    whole, start = ids(messages), len(ids(messages[:-1], add_generation_prompt=True))
    whole = whole[: len(whole) - whole[::-1].index(tokenizer.eos_token_id)]
    return torch.tensor(whole), torch.tensor([IGNORED] * start + whole[start:])


def padded_pass(model: Any, batch: list[Sample]) -> float:
    ids = pad_sequence([ids for ids, _ in batch], batch_first=True)
    labels = pad_sequence([labels for _, labels in batch], batch_first=True, padding_value=IGNORED)
    loss = model(input_ids=ids, labels=labels, use_cache=False).loss
    loss.backward()
    return float(loss.item())


def lean_pass(model: Any, batch: list[Sample]) -> float:
    base, total = model.get_base_model(), 0.0
    count = sum(int((labels != IGNORED).sum()) for _, labels in batch)
    for ids, labels in batch:
        hidden = base.model(input_ids=ids[None, :-1], use_cache=False).last_hidden_state[0]
        learned = labels[1:] != IGNORED
        logits = base.lm_head(hidden[learned])
        loss = cross_entropy(logits, labels[1:][learned], reduction="sum") / count
        loss.backward()
        total += loss.item()
    return total


def packed_pass(model: Any, batch: list[Sample]) -> float:
    base = model.get_base_model()
    ids = torch.cat([ids[:-1] for ids, _ in batch])
    labels = torch.cat([labels[1:] for _, labels in batch])
    positions = torch.cat([torch.arange(len(ids) - 1) for ids, _ in batch])
    output = base.model(input_ids=ids[None], position_ids=positions[None], use_cache=False)
    learned = labels != IGNORED
    loss = cross_entropy(base.lm_head(output.last_hidden_state[0, learned]), labels[learned])
    loss.backward()
    return float(loss.item())


PASSES = {"padded": padded_pass, "lean": lean_pass, "packed": packed_pass}


def lora_for(model: Any, rank: int) -> Any:
    """On every projection, as in Troupe. "all-linear" would double the rank of experts' inputs."""
    targets: dict[str, Any] = {"target_modules": "all-linear"}
    if hasattr(model.config, "num_experts"):
        targets = {
            "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
        }
    return peft.LoraConfig(r=rank, lora_alpha=2 * rank, **targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("chats", type=Path)
    parser.add_argument("--mode", choices=PASSES, default="lean")
    parser.add_argument("--experts", help="an experts_implementation of transformers")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()

    libc = ctypes.CDLL(None)  # Keeps freed memory in the heap, which spares PyTorch page faults.
    libc.mallopt(-1, 2**31 - 1)
    libc.mallopt(-4, 0)
    torch.set_num_threads(2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, experts_implementation=args.experts
    )
    model = peft.get_peft_model(base, lora_for(base, args.rank)).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4, fused=True)
    lines = args.chats.read_text().splitlines()[: args.batch * args.steps]
    samples = [encode(tokenizer, json.loads(line)["messages"]) for line in lines]

    for first in range(0, len(samples), args.batch):
        began, batch = time.perf_counter(), samples[first : first + args.batch]
        loss = PASSES[args.mode](model, batch)
        optimizer.step()
        optimizer.zero_grad()
        tokens = sum(len(ids) - 1 for ids, _ in batch)
        step = {"step_s": time.perf_counter() - began, "loss": loss, "tokens": tokens}
        print(json.dumps(step), flush=True)


if __name__ == "__main__":
    main()
