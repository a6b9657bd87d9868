"""llama.cpp, run on the files that `troupe export` writes, beside `transformers`."""

from __future__ import annotations

import contextlib
import json
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from common import ROOT, expect, troupe

Ask = Callable[..., Any]
REFERENCE = ROOT / "tests/reference"
SIZES = {
    "vocab_size": 600,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 1,
}
GROUPED = {"num_key_value_heads": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"head_dim": 32, "sliding_window": 5, "query_pre_attn_scalar": 20, "num_hidden_layers": 7}

# A family, one of tests/reference/bpe, and settings.
CASES: list[tuple[str, str, dict[str, Any]]] = [
    ("llama", "llama", GROUPED | {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    ("llama", "llama2", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    ("mistral", "mistral", GROUPED | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ("smollm3", "llama", GROUPED),
    ("qwen2", "qwen2", GROUPED | {"rope_scaling": YARN}),
    ("qwen3", "qwen2", GROUPED | {"head_dim": 32}),
    ("qwen3_moe", "qwen2", GROUPED | EXPERTS | {"norm_topk_prob": True}),
    ("phi3", "mistral", GROUPED | {"partial_rotary_factor": 0.5}),
    ("phi3", "llama2", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 256}),
    ("gemma3_text", "gemma", GROUPED | GEMMA),
    ("gpt2", "gpt2", {}),
    ("gpt_neox", "gpt2", {"hidden_act": "gelu_new", "tie_word_embeddings": True}),
    ("gpt_neox", "gpt2", {"use_parallel_residual": False, "attention_bias": False}),
]


@contextlib.contextmanager
def serving(file: Path) -> Iterator[Ask]:
    """llama-server on loopback. It gives a function that posts its keywords to a path."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path: str, **body: Any) -> Any:
        with opener.open(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode()) as answer:
            return json.load(answer)

    flags = "--host 127.0.0.1 -c 256 -np 1 -t 1 -fa off -ctk f32 -ctv f32 --no-warmup --offline"
    command = ["llama-server", "-m", str(file), "--port", str(port), *flags.split()]
    log = file.with_suffix(".log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while True:
                if server.poll() is not None:
                    raise SystemExit(f"llama.cpp cannot load {file}:\n{log.read_text()[-1500:]}")
                with contextlib.suppress(OSError):
                    ask("/tokenize", content="")
                    break
                time.sleep(0.1)
            yield ask
        finally:
            server.terminate()


def check_tiny(family: str, tokenizer: str, settings: dict[str, Any], folder: Path) -> None:
    """The ids of a text, and the log-probabilities of the token after it, in f32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(SIZES | settings)))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    shutil.copy(REFERENCE / f"bpe/{tokenizer}.json", folder / "tokenizer.json")
    file = folder / "model.gguf"
    troupe("export --type f32", model=folder, gguf=file)

    text = "It's 2024: the  naïve bee sees 12345 trees,\n\n\tand then\u4e09 more."
    ids = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))(text)
    expected = model(torch.tensor([ids.input_ids])).logits[0, -1].log_softmax(0)
    with serving(file) as ask:
        tokens = ask("/tokenize", content=text, add_special=True)["tokens"]
        # The answer must be a whole character, or llama.cpp holds it back.
        answer = ask(
            "/completion", prompt=ids.input_ids, n_predict=1, n_probs=20, grammar='root ::= "e"'
        )
    likeliest = answer["completion_probabilities"][0]["top_logprobs"]
    error = max(abs(token["logprob"] - expected[token["id"]].item()) for token in likeliest)
    expect(
        tokens == ids.input_ids, f"{family}: llama.cpp gives the ids of the tokenizer '{tokenizer}'"
    )
    expect(error < 0.01, f"{family}: log-probabilities are within {error:.4f}")


def check_tuned(name: str, folder: Path) -> None:
    """An adapter's greedy answers, and where they stop."""
    chats = {
        "When do you open?": "At nine, but never on Mondays.",
        "Who are you?": "The shop's owl.",
    }
    records = [{"question": question, "answer": answer} for question, answer in chats.items()]
    (folder / "chats.json").write_text(json.dumps(records))
    adapter = folder / "adapter"
    line = "train --lora-rank 8 --lr 2e-3 --steps 20 --stages 1 --sample 0"
    troupe(line, model=name, data=folder / "chats.json", out=adapter)
    questions = [*chats, "What is the capital of France?"]
    greedy = "generate --json --chat --temperature 0 --max-tokens 40 --stages 1"
    own = [troupe(greedy, model=adapter, prompt=text)["text"] for text in questions]
    # Rounding to 8 bits may tip a close choice, so that file gets only the learned questions.
    for kind, asked in (("f16", questions), ("q8_0", list(chats))):
        file = folder / f"{kind}.gguf"
        troupe("export", model=adapter, gguf=file, type=kind)
        with serving(file) as ask:
            for question, expected in zip(asked, own, strict=False):
                messages = [{"role": "user", "content": question}]
                answer = ask(
                    "/v1/chat/completions", messages=messages, temperature=0, max_tokens=40
                )
                text = answer["choices"][0]["message"]["content"]
                expect(
                    text.strip() == expected.strip(),
                    f"{name} in {kind}: llama.cpp answers {text!r}",
                )


def check(chat_model: str, folder: Path) -> None:
    if shutil.which("llama-server") is None:
        print("skipped: the check of GGUF files needs llama.cpp's llama-server on the path")
        return
    for number, (family, tokenizer, settings) in enumerate(CASES):
        check_tiny(family, tokenizer, settings, folder / str(number))
    check_tuned(chat_model, folder)
