"""Token ids against those of `tokenizers`, and what they cost in processor time."""

from __future__ import annotations

import random
import resource
import unicodedata
from pathlib import Path

import make_tokenizers
from common import ROOT, expect, troupe
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MEGABYTE = 1_000_000
UNIGRAMS = ["google-t5/t5-small", "FacebookAI/xlm-roberta-base"]


def mixture(*ranges: tuple[int, int]) -> str:
    """Random characters from the ranges, with spaces, line ends, digits and signs among them."""
    draw = random.Random(0)
    wide = [chr(code) for first, last in ranges for code in range(first, last + 1)]
    known = [c for c in wide if unicodedata.category(c) != "Cn"]
    return "".join(
        draw.choice(known if draw.random() < 0.7 else "   \n\n\t1's.a") for _ in range(100_000)
    )


def texts(prose: str) -> dict[str, str]:
    return {
        "prose": prose,
        "code": "".join(path.read_text() for path in sorted(ROOT.glob("tensor/src/*/*.cpp"))),
        "emoji": mixture((0x1F300, 0x1F6FF), (0x200D, 0x200D), (0xFE0F, 0xFE0F)),
        "CJK": mixture((0x3000, 0x30FF), (0x4E00, 0x5FFF), (0xAC00, 0xAFFF), (0x1100, 0x11FF)),
        "combining marks": mixture((0x61, 0x7A), (0x300, 0x36F), (0x900, 0x97F), (0x1E00, 0x1EFF)),
        "alphabets": mixture((0x370, 0x52F), (0x5D0, 0x6FF), (0xE00, 0xE7F)),
        "spaces and signs": mixture((0xE, 0xFF), (0x180E, 0x180E), (0x2000, 0x218B)),
        "long runs": "x".join(unit * 100_003 for unit in (" ", "a", "\n", "7", "!", "ab", "中")),
    }


def seconds_to_tokenize(model: str, text: str, scratch: Path) -> float:
    """The least processor time of three runs of the whole command."""
    data = scratch / "timed.txt"
    data.write_text(text)

    def once() -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        troupe("tokenize --overwrite", model=model, data=data, out=scratch / "timed.bin")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return min(once() for _ in range(3))


def compare(name: str, file: Path, prose: str, scratch: Path) -> None:
    theirs = Tokenizer.from_file(str(file))
    (scratch / "tokenizer.json").write_bytes(file.read_bytes())
    for kind, text in texts(prose).items():
        (scratch / "text.txt").write_text(text)
        ids = troupe("tokenize", model=scratch, data=scratch / "text.txt")
        size = len(text.encode()) / MEGABYTE
        expect(ids == theirs.encode(text).ids, f"{name}: the same ids for {size:.1f} MB of {kind}")


def measure(name: str, prose: str, scratch: Path) -> None:
    """Speeds depend on the machine, so only their ratio is checked: time must stay near linear."""
    model = str(scratch)
    start = seconds_to_tokenize(model, "a", scratch)

    def speed(text: str) -> float:
        nonlocal start  # One slow spell at the beginning would make every short text look fast.
        start = min(start, seconds_to_tokenize(model, "a", scratch))
        seconds = max(seconds_to_tokenize(model, text, scratch) - start, 1e-3)
        return len(text.encode()) / MEGABYTE / seconds

    many = prose * (10 * MEGABYTE // len(prose) + 1)
    print(f"      {name}: loads in {start:.2f} s; MB/s for the prose {speed(prose):.1f},", end=" ")
    print(f"and repeated to 10 MB {speed(many):.1f}")
    for kind, unit in (("spaces", " "), ("letters", "a"), ("marks", "\u0301\u0316")):
        short, long = (speed(unit * (size * MEGABYTE // len(unit.encode()))) for size in (2, 8))
        expect(long >= short / 2, f"{name}: MB/s for 2 and 8 MB of {kind}: {short:.1f}, {long:.1f}")


def trained_styles(prose: str, scratch: Path) -> dict[str, Path]:
    """Each has seen only the start of each text, so that the rest has characters that it lacks."""
    corpus = [text[:3000] for text in texts(prose).values()] + prose[:300_000].splitlines()
    styles = ("llama2", "mistral", "gemma", "unigram")
    files = {style: scratch / f"{style}.json" for style in styles}
    for style, file in files.items():
        file.write_text(getattr(make_tokenizers, style)(corpus, 12_000))
    return files


def check(models: list[str], prose: str, scratch: Path) -> None:
    published = {model: Path(hf_hub_download(model, "tokenizer.json")) for model in models}
    unigrams = {model: Path(hf_hub_download(model, "tokenizer.json")) for model in UNIGRAMS}
    # The small ones have the patterns and normalizers of Llama 3 and Qwen2.
    small = {name: ROOT / f"tests/reference/bpe/{name}.json" for name in ("llama", "qwen2")}
    for name, file in (published | small).items():
        compare(name, file, prose, scratch)
        measure(name, prose, scratch)
    for name, file in (unigrams | trained_styles(prose, scratch)).items():
        compare(name, file, prose, scratch)
