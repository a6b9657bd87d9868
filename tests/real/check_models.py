"""Evaluating, sampling and training published models over two stages, against `transformers`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import peer
import torch
from common import ROOT, expect, expect_near, troupe
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

SEQ = 256
STEPS, LR = 5, 5e-5
TRAIN = f"train --stages 2 --steps {STEPS} --warmup 0 --dropout 0 --no-shuffle --overwrite"
PROMPT = "The keeper of the harbour looked at the tide and said,"


def load(model: str | Path) -> Any:
    loaded, report = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, output_loading_info=True
    )
    if isinstance(model, Path):
        expect(not any(report.values()), f"transformers loads {model.name} with nothing amiss")
    return loaded


def check_steps(name: str, theirs: Any, batches: list[peer.Batch], **flags: object) -> None:
    """Trains both on the same batches."""
    out = Path(str(flags["out"]))
    metrics = out.with_suffix(".jsonl")
    metrics.unlink(missing_ok=True)
    rows, seq = batches[0][0].shape
    troupe(f"{TRAIN} --min-lr {LR}", lr=LR, batch=rows, seq=seq, metrics=metrics, **flags)
    ours = [json.loads(line) for line in metrics.read_text().splitlines()]
    pairs = list(zip(ours, peer.train(theirs, batches, LR), strict=True))
    loss = max(abs(a["loss"] - b["loss"]) for a, b in pairs)
    norm = max(abs(a["grad_norm"] / b["grad_norm"] - 1) for a, b in pairs)
    expect(
        loss < 1e-4 and norm < 1e-3,
        f"{name}: {STEPS} steps' losses within {loss:.1e}, and norms within a share of {norm:.1e}",
    )
    after = [peer.mean_loss(model, batches[:1]) for model in (load(out), theirs)]
    expect_near(f"{name}: the saved model's loss", *after)


def check_lora(model: str, data: Path, batch: peer.Batch, scratch: Path) -> None:
    adapter, merged = scratch / "adapter", scratch / "merged"
    troupe(
        f"{TRAIN} --lora-rank 4 --lr 1e-3 --batch 2 --seq 64", model=model, data=data, out=adapter
    )
    troupe("merge --overwrite", model=adapter, out=merged)
    by_peft = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    loss = peer.mean_loss(by_peft, [batch])
    with by_peft.disable_adapter():
        gain = peer.mean_loss(by_peft, [batch]) - loss
    expect(gain > 0.01, f"{model}: in PEFT, the adapter lowers the loss by {gain:.3f}")
    expect_near(f"{model}: the merged adapter's loss", peer.mean_loss(load(merged), [batch]), loss)


def check_chat(model: str, tokenizer: Any, scratch: Path) -> None:
    data = ROOT / "tests/reference/text/chats.jsonl"
    chats = [json.loads(line)["messages"] for line in data.read_text().splitlines()]
    theirs = load(model)
    asked = tokenizer.apply_chat_template(
        chats[0][:1], add_generation_prompt=True, return_dict=False
    )
    line = "generate --stages 2 --chat --max-tokens 50 --temperature 0 --json"
    ids = troupe(line, model=model, prompt=chats[0][0]["content"])["ids"]
    expect(ids == peer.greedy(theirs, asked, 50), f"{model}: the same answer of {len(ids)} tokens")
    batches = [peer.chat_batch(tokenizer, chats)] * STEPS
    check_steps(
        f"{model}, on messages", theirs, batches, model=model, data=data, out=scratch / "tuned"
    )


def check(model: str, prose: str, scratch: Path) -> None:
    data = scratch / "prose.txt"
    data.write_text(prose)
    # Troupe goes first, so that it is the one to download the model.
    score = troupe("eval --stages 2 --json", model=model, data=data, seq=SEQ)
    # AutoTokenizer may choose a class that overrides the steps in tokenizer.json.
    theirs, tokenizer = load(model), PreTrainedTokenizerFast.from_pretrained(model)
    ids = tokenizer.encode(prose)
    loss = peer.mean_loss(theirs, peer.stream_batches(ids, SEQ, 2))
    expect_near(f"{model}: the loss on {score['tokens']} tokens", score["loss"], loss)

    line = "generate --stages 2 --max-tokens 50 --temperature 0 --json"
    written = troupe(line, model=model, prompt=PROMPT)
    greedy = peer.greedy(theirs, tokenizer.encode(PROMPT), 50)
    text = tokenizer.decode(greedy, skip_special_tokens=True)
    reason = "stop" if greedy[-1] == theirs.generation_config.eos_token_id else "length"
    expect(
        written == {"ids": greedy, "text": text, "finish_reason": reason},
        f"{model}: the same {len(greedy)} greedy tokens",
    )

    batches = peer.stream_batches(ids, 64, 2)[:STEPS]
    check_steps(model, theirs, batches, model=model, data=data, out=scratch / "tuned")
    published, saved = (
        AutoTokenizer.from_pretrained(source).encode(prose) for source in (model, scratch / "tuned")
    )
    expect(saved == published, f"{model}: transformers loads the saved tokenizer")
    check_lora(model, data, batches[0], scratch)
    if tokenizer.chat_template:
        check_chat(model, tokenizer, scratch)
