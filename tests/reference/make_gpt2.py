"""Trains a tiny GPT-2 with `transformers`, as the reference for `troupe train`.

    make_gpt2.py           writes gpt2/: the first weights, the tokens, and what ten steps give
    make_gpt2.py DIR       checks that `transformers` loads DIR, trained by Troupe on that recipe,
                           and that it computes what the reference does

The sizes are odd on purpose. tests/apps/train_test.cpp has the same recipe as flags.
"""

from __future__ import annotations

import json
import math
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import GPT2Config, GPT2LMHeadModel

FOLDER = Path(__file__).resolve().parent / "gpt2"
VOCABULARY, SEQ, BATCH, STEPS = 101, 19, 7, 10
LR, MIN_LR, WARMUP, CLIP = 3e-3, 1e-4, 3, 0.9


def learning_rate(step: int) -> float:
    if step <= WARMUP:
        return LR * step / WARMUP
    return MIN_LR + (LR - MIN_LR) * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


def make_tokens() -> torch.Tensor:
    """Skewed, so that there is something to learn."""
    noise = torch.rand(STEPS * BATCH * SEQ + 1, generator=torch.Generator().manual_seed(1))
    return (noise**3 * VOCABULARY).long()


def make_model() -> GPT2LMHeadModel:
    torch.manual_seed(0)
    sizes = {"n_embd": 21, "n_head": 3, "n_layer": 3, "n_inner": 37, "n_positions": 23}
    rates = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes, **rates)
    model = GPT2LMHeadModel(config)
    with torch.no_grad():  # So that no bias is 0, no gain is 1 and attention is far from uniform.
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def train(model: GPT2LMHeadModel, tokens: torch.Tensor) -> list[dict[str, float]]:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-8)
    history = []
    for step, batch in enumerate(tokens.unfold(0, SEQ + 1, SEQ).split(BATCH), start=1):
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step)
        optimizer.step()
        optimizer.zero_grad()
        history.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": learning_rate(step)})
    return history


def write_reference() -> None:
    model, tokens = make_model(), make_tokens()
    model.save_pretrained(FOLDER)
    (FOLDER / "tokens.bin").write_bytes(tokens.numpy().astype("<u2").tobytes())
    lines = [json.dumps(step) + "\n" for step in train(model, tokens)]
    (FOLDER / "steps.jsonl").write_text("".join(lines))
    trained = {name: parameter.detach() for name, parameter in model.named_parameters()}
    save_file(trained, FOLDER / "trained.safetensors")


def check(folder: str) -> None:
    theirs, tokens = make_model(), make_tokens()
    train(theirs, tokens)
    ours, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    if any(report.values()):
        sys.exit(f"{folder} did not load cleanly: {report}")
    ids = tokens[None, :SEQ]
    difference = (ours(ids).logits - theirs(ids).logits).abs().max().item()
    print(f"{folder} loads, and its logits are within {difference:.1e} of the reference's")
    sys.exit(0 if difference < 1e-4 else 1)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        check(sys.argv[1])
    else:
        write_reference()
