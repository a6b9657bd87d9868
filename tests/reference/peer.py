"""What PyTorch makes of a model and some data, for Troupe's results to be compared with."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

IGNORED = -100
Batch = tuple[torch.Tensor, torch.Tensor]


def stream_batches(ids: list[int], seq: int, batch: int) -> list[Batch]:
    samples = torch.tensor(ids).unfold(0, seq + 1, seq)
    return [(part[:, :-1], part[:, 1:]) for part in samples.split(batch)]


def chat_labels(tokenizer: Any, messages: list[dict[str, str]]) -> tuple[list[int], list[int]]:
    """A conversation's ids by the model's own template, and those of the assistant's turns."""

    def ids_of(count: int, **options: bool) -> list[int]:
        return list(tokenizer.apply_chat_template(messages[:count], return_dict=False, **options))

    ids = ids_of(len(messages))
    labels = [IGNORED] * len(ids)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            first = len(ids_of(turn, add_generation_prompt=True))
            last = ids.index(tokenizer.eos_token_id, first) + 1
            labels[first:last] = ids[first:last]
    return ids, labels


def chat_batch(tokenizer: Any, chats: list[list[dict[str, str]]]) -> Batch:
    ids, labels = zip(*(chat_labels(tokenizer, chat) for chat in chats), strict=True)

    def padded(rows: Iterable[list[int]], padding: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, padding)

    return padded(ids, 0)[:, :-1], padded(labels, IGNORED)[:, 1:]


def summed_loss(model: Any, batch: Batch) -> torch.Tensor:
    logits = model(batch[0]).logits.flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, batch[1].flatten(), reduction="sum")


def router_loss(model: Any, batch: Batch) -> Any:
    """With each sample as a microbatch of its own."""
    if not getattr(model.config, "output_router_logits", False):
        return 0
    losses = [model(ids[None]).aux_loss for ids in batch[0]]
    return model.config.router_aux_loss_coef * torch.stack(losses).mean()


def mean_loss(model: Any, batches: list[Batch]) -> float:
    with torch.no_grad():
        total = sum(float(summed_loss(model, batch)) for batch in batches)
    return total / sum(int((targets != IGNORED).sum()) for _, targets in batches)


def greedy(model: Any, prompt: list[int], count: int) -> list[int]:
    ids = torch.tensor([prompt])
    mask = torch.ones_like(ids)
    output = model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return list(output[0, len(prompt) :].tolist())


def train(model: Any, batches: list[Batch], lr: float) -> list[dict[str, float]]:
    """With Troupe's defaults, but at a steady rate and without dropout."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), eps=1e-8)
    history = []
    for batch in batches:
        loss = summed_loss(model.eval(), batch) / (batch[1] != IGNORED).sum()
        loss = loss + router_loss(model, batch)
        loss.backward()
        # PyTorch's own norm adds in f32, which loses digits over an embedding's many elements.
        reached = [p.grad.double().norm() for p in trained if p.grad is not None]
        norm = torch.stack(reached).norm().float()
        torch.nn.utils.clip_grads_with_norm_(trained, 1.0, norm)
        optimizer.step()
        optimizer.zero_grad()
        history.append({"loss": loss.item(), "grad_norm": norm.item()})
    return history
