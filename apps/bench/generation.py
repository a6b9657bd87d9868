"""Generating, against llama.cpp at the same bits per weight.

Troupe's speed is that of a whole `generate --prompts`, with its prompts of a dozen tokens. That of
llama.cpp is what `llama-batched-bench` reports for the drawing alone.
"""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from chat import MODEL
from race import Contender, print_table, race
from runs import Command, Run, RunError

TOKENS = 64
PROMPT_TOKENS = 12
# For each --quantize, llama.cpp's types with as many bits.
TYPES = {"none": ["bf16", "f16"], "int8": ["q8_0"], "int4": ["q4_0", "iq4_nl"]}


def finished(command: Command) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RunError(f"{' '.join(words)} failed:\n{result.stderr[-2000:]}")
    return result


def run_troupe(program: Path, folder: Path, sequences: int, *flags: str) -> Run:
    prompts = folder / "prompts.txt"
    stories = (f"Story number {i}. Once upon a time there was\n" for i in range(sequences))
    prompts.write_text("".join(stories))
    drawing = [f"--prompts={prompts}", "--temperature=0", f"--max-tokens={TOKENS}"]
    summary = finished([program, "generate", f"--model={MODEL}", *drawing, *flags]).stderr
    return Run(float(re.findall(r"([\d.]+) tokens/s", summary)[0]))


def run_llama(file: Path, sequences: int, flash_attention: str) -> Run:
    # It draws a quarter as many for a batch, which would otherwise take a minute.
    sizes = ["-npp", PROMPT_TOKENS, "-ntg", TOKENS // min(sequences, 4), "-npl", sequences]
    settings = ["-t", 2, "-c", 4096, "-fa", flash_attention, "--output-format", "jsonl"]
    lines = finished(["llama-batched-bench", "-m", file, *sizes, *settings]).stdout.splitlines()
    return Run(next(json.loads(line) for line in lines if line.startswith("{"))["speed_tg"])


def compare_stages(program: Path, folder: Path, rounds: int) -> None:
    contenders = [
        Contender(
            f"16 sequences, --threads=1 {stages}",
            partial(run_troupe, program, folder, 16, "--threads=1", stages),
        )
        for stages in ("--stages=2", "--stages=1")
    ]
    race([[contender] for contender in contenders], rounds)
    print_table(contenders, "tokens/s")


def compare(program: Path, rounds: int) -> None:
    if shutil.which("llama-batched-bench") is None:
        raise RunError("llama.cpp's programs are not on the path")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        whole = folder / "whole.gguf"
        finished([program, "export", f"--model={MODEL}", f"--gguf={whole}", "--type=f32"])
        for quantize, types in TYPES.items():
            for kind in types:
                finished(["llama-quantize", whole, folder / kind, kind])
            for sequences in (1, 16):
                flag = f"--quantize={quantize}"
                run = partial(run_troupe, program, folder, sequences, flag)
                own = Contender(f"{sequences} at once, Troupe {flag}", run)
                peers = [
                    Contender(
                        f"llama.cpp {kind}, flash attention {flash}",
                        partial(run_llama, folder / kind, sequences, flash),
                    )
                    for kind in types
                    for flash in ("on", "off")
                ]
                race([[own], peers], rounds)
                print_table([own, max(peers, key=Contender.speed)], "tokens/s")
        compare_stages(program, folder, rounds)
