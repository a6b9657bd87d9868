"""Trains small tokenizers of each kind on text/sample.txt, and records what `tokenizers` gives."""

from __future__ import annotations

import json
import unicodedata
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

HERE = Path(__file__).resolve().parent
SAMPLE = (HERE / "text/sample.txt").read_text()
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ASCII = [SAMPLE.encode("ascii", "ignore").decode(), "e" * 40]
SPACE = "\u2581"
SPECIALS = ["<unk>", "<s>", "</s>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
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
    "<s>a</s> <s> b\u2581c <unk>\u6f22\u5b57<0x41> \u2581\u2581 x\u00b2tide tide\u203f <left>tide",
    "1234567 bees, a..b--c;;d <right> \n\n e",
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


def of_characters(
    model: models.Model, trainer: trainers.Trainer, corpus: list[str]
) -> dict[str, Any]:
    """Trained on words that begin with their space, as SentencePiece does."""
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre.Metaspace()
    tokenizer.train_from_iterator(corpus, trainer)
    return dict(json.loads(tokenizer.to_str()))


def with_byte_fallback(corpus: list[str], size: int) -> Tokenizer:
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=SPECIALS, show_progress=False)
    file = of_characters(
        models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True), trainer, corpus
    )
    vocabulary = file["model"]["vocab"]
    for token in [*BYTES, SPACE * 2, SPACE * 4]:
        vocabulary.setdefault(token, len(vocabulary))
    file["model"]["merges"] += [[SPACE, SPACE], [SPACE * 2, SPACE * 2]]
    tokenizer = Tokenizer.from_str(json.dumps({**file, "pre_tokenizer": None}))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer


def llama2(corpus: list[str] = ASCII, size: int = 300) -> str:
    """Phi-3's too."""
    tokenizer = with_byte_fallback(corpus, size)
    tokenizer.normalizer = norm.Sequence([norm.Prepend(SPACE), norm.Replace(" ", SPACE)])
    tokenizer.add_tokens([AddedToken("<right>", rstrip=True, normalized=False), "<left>"])
    return str(tokenizer.to_str())


def mistral(corpus: list[str] = ASCII, size: int = 300) -> str:
    tokenizer = with_byte_fallback(corpus, size)
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    return str(tokenizer.to_str())


def gemma(corpus: list[str] = ASCII, size: int = 300) -> str:
    tokenizer = with_byte_fallback(corpus, size)
    tokenizer.normalizer = norm.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback()])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("\n\n", SPACE * 2)])
    return str(tokenizer.to_str())


def unigram(corpus: list[str] = ASCII, size: int = 300) -> str:
    """With tokens for only some bytes."""
    options = {"special_tokens": SPECIALS, "unk_token": "<unk>", "show_progress": False}
    file = of_characters(
        models.Unigram(), trainers.UnigramTrainer(vocab_size=size, **options), corpus
    )
    file["model"]["vocab"] += [[token, 0.0] for token in BYTES[:0xE6]]
    file["model"]["byte_fallback"] = True
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.normalizer = norm.Sequence([norm.NFKC(), norm.Replace(Regex(" {2,}"), " ")])
    tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    return str(tokenizer.to_str())


def splitting() -> str:
    """With Oniguruma's own syntax, every way to split, and a gap in the added ids."""
    splits = [
        pre.Split(Regex(r"\p{N}{1,3}+"), "isolated"),
        pre.Split(Regex("[a-z&&[^e]]"), "merged_with_next"),
        pre.Split(Regex("[.;]"), "contiguous"),
        pre.Split(Regex("-*"), "merged_with_previous", invert=True),
        pre.Punctuation(),
        pre.ByteLevel(add_prefix_space=True, use_regex=False),
    ]
    file = json.loads(trained(split_as("+"), ["<s>"]).to_str())
    file["added_tokens"][0]["id"] += 7
    file["pre_tokenizer"] = json.loads(pre.Sequence(splits).__getstate__())
    return json.dumps(file, ensure_ascii=False)


def main() -> None:
    expected = {}
    for make in (gpt2, llama, qwen2, unusual, llama2, mistral, gemma, unigram, splitting):
        file = make()
        (HERE / f"bpe/{make.__name__}.json").write_text(file + "\n")
        expected[make.__name__] = [Tokenizer.from_str(file).encode(text).ids for text in TEXTS]
    cases = json.dumps({"texts": TEXTS, "ids": expected}, separators=(",", ":"))
    (HERE / "bpe/expected.json").write_text(cases + "\n")


if __name__ == "__main__":
    main()
