"""LoRA on mid-sized models with experts and with linear attention, against `transformers`.

The weights are random, and stored in bf16 as published ones are. The tokenizer is that of `chat`.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import chat
from turns import take_turns

SHARED = {"vocab_size": 49152, "hidden_size": 768, "num_hidden_layers": 8}
SETTINGS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 288,
        "norm_topk_prob": True,
    },
    "qwen3_5_text": {
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "intermediate_size": 2688,
        "linear_num_key_heads": 12,
        "linear_num_value_heads": 12,
        "tie_word_embeddings": True,
    },
}
# The fastest of the peer's modes. Its recurrent state would run on across packed chats.
MODES = {"qwen3_moe": "packed", "qwen3_5_text": "lean"}


def write_model(family: str, folder: str) -> None:
    import torch
    import transformers as tf

    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **SHARED, **SETTINGS[family])
    tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tf.AutoTokenizer.from_pretrained(chat.MODEL).save_pretrained(folder)


def compare(family: str, program: Path, text: Path | None, turns: int) -> None:
    with tempfile.TemporaryDirectory() as model:
        subprocess.run([sys.executable, __file__, family, model], check=True, capture_output=True)
        with chat.commands(program, text, turns, model, batch=8) as (troupe, peer):
            own, theirs = take_turns([troupe, [*peer, f"--mode={MODES[family]}"]], turns)
    chat.print_result(own, theirs, MODES[family])


if __name__ == "__main__":
    write_model(*sys.argv[1:])
