"""Trains small tokenizers of each kind on text/sample.txt, and records what `tokenizers` gives."""

from __future__ import annotations

import json
import unicodedata
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

HERE = Path(__file__).resolve().parent
SAMPLE = (HERE / "text/sample.txt").read_text()
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEXTS = [
    SAMPLE,
    unicodedata.normalize("NFD", SAMPLE),
    "",
    "a\u0323\u0307 a\u0307\u0323 \u0301x \u1100\u1161\u11a8 \u212b \u0958 z" + "\u0301\u0316" * 20,
    " " * 70 + "x" + "\n" * 9 + " \t \r\n\r\n y\u00a0\u3000\u180e\u180e \u0085\u2028z  ",
    "e" * 131 + " " + "the" * 40 + "1" * 20 + "!" * 30 + "'S '\u017f\x01\x04\x7f",
    "<|endoftext|>a<|begin_of_text|> <|im_start|>user\n<|im_end|<|im_end|><|eot_id|>",
    "a  <left> <right>  b tide tides _tide (tide) HARBOUR WALL <l<left>> x--y",
    " pencilled harbours",
]


def trained(splits: list[pre.PreTokenizer], specials: list[str], whole: bool = True) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splits[0] if len(splits) == 1 else pre.Sequence(splits)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre.ByteLevel.alphabet() if whole else []
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([SAMPLE, " " * 40, "e" * 40], trainer)
    tokenizer.add_special_tokens(specials)
    return tokenizer


def split_as(digits: str) -> list[pre.PreTokenizer]:
    words = pre.Split(Regex(WORDS.replace("DIGITS", digits)), "isolated")
    return [words, pre.ByteLevel(add_prefix_space=False, use_regex=False)]


def gpt2() -> str:
    """With merges in the old spelling, and no type."""
    tokenizer = trained([pre.ByteLevel(add_prefix_space=False)], ["<|endoftext|>"])
    file = json.loads(tokenizer.to_str())
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    del file["model"]["type"]
    return json.dumps(file, ensure_ascii=False)


def llama() -> str:
    """With a word that only ignore_merges reaches."""
    file = json.loads(trained(split_as("{1,3}"), []).to_str())
    file["model"]["vocab"]["Ġpencilled"] = len(file["model"]["vocab"])
    file["model"]["ignore_merges"] = True
    tokenizer = Tokenizer.from_str(json.dumps(file))
    bos = "<|begin_of_text|>"
    tokenizer.add_special_tokens([bos, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
    start = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), start])
    return str(tokenizer.to_str())


def qwen2() -> str:
    tokenizer = trained(split_as(""), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.normalizer = norm.NFC()
    return str(tokenizer.to_str())


def unusual() -> str:
    """With the settings that the others leave out, and without a token for every byte."""
    splits = [pre.Split("--", "removed"), pre.Digits(True), pre.ByteLevel(add_prefix_space=True)]
    tokenizer = trained(splits, [], whole=False)
    tokenizer.normalizer = norm.Sequence([norm.NFKD(), norm.Lowercase()])
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<l", normalized=False),
            AddedToken("tide", single_word=True),
            AddedToken("Harbour Wall", normalized=True),
        ]
    )
    return str(tokenizer.to_str())


def main() -> None:
    expected = {}
    for make in (gpt2, llama, qwen2, unusual):
        file = make()
        (HERE / f"bpe/{make.__name__}.json").write_text(file + "\n")
        expected[make.__name__] = [Tokenizer.from_str(file).encode(text).ids for text in TEXTS]
    cases = json.dumps({"texts": TEXTS, "ids": expected}, separators=(",", ":"))
    (HERE / "bpe/expected.json").write_text(cases + "\n")


if __name__ == "__main__":
    main()
