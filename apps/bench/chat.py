"""LoRA on a file of conversations, against `transformers` and PEFT at their leanest."""

from __future__ import annotations

import contextlib
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from race import spread
from runs import HERE, WARMUP, Command, RunError
from turns import Step, take_turns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16
BATCH = 16


def write_chats(words: list[str], out: Path, count: int = 200) -> None:
    """Passages of `words` as questions and answers, whose lengths vary as real ones do."""
    draw = random.Random(0)

    def passage(median_words: int, most: int) -> str:
        length = min(most, max(3, round(median_words * draw.lognormvariate(0, 0.8))))
        start = draw.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    with out.open("w") as file:
        for _ in range(count):
            question = {"role": "user", "content": passage(25, 200)}
            answer = {"role": "assistant", "content": passage(45, 350)}
            print(json.dumps({"messages": [question, answer]}), file=file)


def print_row(name: str, steps: list[Step], own: list[Step]) -> float:
    timed = list(zip(steps, own, strict=True))[WARMUP:]
    speeds = [step.report["tokens"] / step.seconds for step, _ in timed]
    ratios = [step.seconds / ours.seconds for step, ours in timed]
    figures = f"{spread(speeds, '.0f'):<22}{spread(ratios, '.2f'):<22}"
    print(f"{name:<24}{figures}{steps[0].report['loss']:<12.6f}{steps[-1].peak_mib:.0f}")
    return statistics.median(ratios)


@contextlib.contextmanager
def commands(
    program: Path, text: Path | None, turns: int, model: str = MODEL, batch: int = BATCH
) -> Iterator[tuple[Command, Command]]:
    """Troupe's and the peer's. Without `text`, the chats are made of Troupe's manual."""
    files = [text] if text else sorted(HERE.parents[1].glob("docs/*.md"))
    with tempfile.TemporaryDirectory() as folder:
        chats, steps = Path(folder, "chats.jsonl"), WARMUP + turns
        words = [word for file in files for word in file.read_text().split()]
        write_chats(words, chats, max(200, batch * steps))
        shared = [f"--batch={batch}", f"--steps={steps}"]
        troupe = [program, "train", f"--model={model}", f"--data={chats}", f"--lora-rank={RANK}"]
        peer = [sys.executable, HERE / "torch_chat_peer.py", model, chats, f"--rank={RANK}"]
        yield [*troupe, *shared, "--no-shuffle", "--metrics=/dev/stdout"], [*peer, *shared]


def print_heading(turns: int) -> None:
    print(f"{f'{turns} steps each, in turn':<24}{'tokens/s':<22}{'ratio':<22}{'first loss':<12}MiB")


def compare_formats(program: Path, text: Path | None, turns: int) -> None:
    """A ratio over 1 is the default's lead."""
    flags = ["--quantize=none", "--quantize=int8", "--quantize=int4", "--precision=bf16"]
    with commands(program, text, turns) as (troupe, _):
        taken = take_turns([[*troupe, flag] for flag in flags], turns)
    print_heading(turns)
    for flag, steps in zip(flags, taken, strict=True):
        print_row(flag, steps, taken[0])


def print_result(own: list[Step], theirs: list[Step], mode: str) -> None:
    print_heading(len(own) - WARMUP)
    print_row("Troupe", own, own)
    ratio = print_row(f"PyTorch, {mode}", theirs, own)
    if [step.report["tokens"] for step in own] != [step.report["tokens"] for step in theirs]:
        raise RunError("the two did not train on the same tokens")
    if abs(own[0].report["loss"] - theirs[0].report["loss"]) > 1e-4:
        raise RunError("the first losses differ")
    print(f"speed over PyTorch's best: {ratio:.2f}")


def compare(program: Path, text: Path | None, turns: int) -> None:
    with commands(program, text, turns) as both:
        own, lean = take_turns(both, turns)
    print_result(own, lean, "lean")
