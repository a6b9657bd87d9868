"""Makes a tiny Llama and a tiny Qwen2, and records what `transformers` and PEFT make of them.

Run make_tokenizers.py first. The Llama is in bf16 shards with a config as version 5 writes it; the
Qwen2 is in f16 without the name prefix, with a config as version 4 wrote it. Each has an adapter.
"""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import peer
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

HERE = Path(__file__).resolve().parent
SEQ, BATCH, STEPS, LR = 37, 3, 5, 3e-3
PROMPT = "The ferry left"
SIZES = {"vocab_size": 509, "hidden_size": 24, "intermediate_size": 29, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 160}

LLAMA_TEMPLATE = r"""{% set date_string = "3 May 2024" %}
{% set own = messages[0].role == "system" %}
{{ bos_token + "<|start_header_id|>system<|end_header_id|>\n\n" -}}
{{ "Cutting Knowledge Date: March 2023\nToday Date: " + date_string + "\n\n" -}}
{{ (messages[0].content | trim if own else "") + "<|eot_id|>" -}}
{% for m in (messages[1:] if own else messages) %}
{{ "<|start_header_id|>" + m.role + "<|end_header_id|>\n\n" + m.content | trim + "<|eot_id|>" -}}
{% endfor %}
{{ "<|start_header_id|>assistant<|end_header_id|>\n\n" if add_generation_prompt -}}"""

CHATML_TEMPLATE = r"""{% if messages[0].role == 'system' %}
{{ '<|im_start|>system\n' + messages[0].content + '<|im_end|>\n' -}}
{% else %}
{{ '<|im_start|>system\nYou keep the harbour. It\'s calm.<|im_end|>\n' -}}
{% endif %}
{% for m in messages if m.role != 'system' %}
{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' -}}
{% endfor %}
{{ '<|im_start|>assistant\n' if add_generation_prompt -}}"""


def perturbed(model: Any) -> Any:
    """So that no bias is 0, no gain is 1 and attention is far from uniform."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.25 * torch.randn_like(parameter)
    return model


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value) + "\n")


def write_llama(folder: Path) -> None:
    rope = {"rope_type": "llama3", "rope_theta": 300.0, "factor": 8.0}
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = tf.LlamaConfig(
        **SIZES,
        **HEADS,
        head_dim=10,
        attention_bias=True,
        mlp_bias=True,
        rope_parameters={**rope, **bands, "original_max_position_embeddings": 48},
        bos_token_id=501,
        eos_token_id=[504, 503],
        pad_token_id=504,
    )
    model = perturbed(tf.LlamaForCausalLM(config))
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="40KB")
    tokens = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend", **tokens})
    (folder / "chat_template.jinja").write_text(LLAMA_TEMPLATE)


def write_qwen2(folder: Path) -> None:
    settings = {
        **SIZES,
        **HEADS,
        "rope_theta": 50.0,
        "rope_scaling": {"type": "linear", "factor": 2.0},
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "sliding_window": 8,
        "eos_token_id": 502,
    }
    folder.mkdir()
    write_json(folder / "config.json", {"model_type": "qwen2", **settings})
    model = perturbed(tf.Qwen2ForCausalLM(tf.Qwen2Config(**settings)))
    save_file(model.model.half().state_dict(), folder / "model.safetensors", {"format": "pt"})
    tokens = {"eos_token": "<|im_end|>", "chat_template": CHATML_TEMPLATE}
    write_json(folder / "tokenizer_config.json", tokens)


def results(folder: Path, lora: LoraConfig) -> dict[str, Any]:
    def load() -> Any:
        return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    text = peer.stream_batches(tokenizer.encode((HERE / "text/sample.txt").read_text()), SEQ, BATCH)
    lines = (HERE / "text/chats.jsonl").read_text().splitlines()
    chats = [json.loads(line)["messages"] for line in lines]
    question = tokenizer.apply_chat_template(
        chats[0][:1], add_generation_prompt=True, return_dict=False
    )
    ids, labels = zip(*(peer.chat_labels(tokenizer, chat) for chat in chats), strict=True)

    adapted = perturbed(get_peft_model(load(), lora))
    adapted.peft_config["default"].base_model_name_or_path = folder.name
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (folder / "adapter/README.md").unlink()
    return {
        "loss": peer.mean_loss(load(), text),
        "greedy": peer.greedy(load(), tokenizer.encode(PROMPT), 30),
        "answer": peer.greedy(load(), question, 10),
        "chat_ids": [token for chat in ids for token in chat],
        "chat_labels": [token for chat in labels for token in chat],
        "text_steps": peer.train(load(), text[:STEPS], LR),
        "chat_steps": peer.train(load(), [peer.chat_batch(tokenizer, chats)] * STEPS, LR),
        "adapter_loss": peer.mean_loss(adapted, text),
        "adapter_steps": peer.train(adapted, text[:STEPS], LR),
    }


def main() -> None:
    some = ["q_proj", "v_proj", "mlp.down_proj"]
    for name, write, lora in (
        ("llama", write_llama, LoraConfig(r=3, lora_alpha=2, target_modules=some)),
        ("qwen2", write_qwen2, LoraConfig(r=2, use_rslora=True, target_modules=["o_proj"])),
    ):
        torch.manual_seed(0)
        folder = HERE / name
        shutil.rmtree(folder, ignore_errors=True)
        write(folder)
        shutil.copy(HERE / f"bpe/{name}.json", folder / "tokenizer.json")
        write_json(folder / "expected.json", results(folder, lora))


if __name__ == "__main__":
    main()
