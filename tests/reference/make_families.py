"""Makes a tiny model of each family, and records what `transformers` makes of it.

    make_families.py            writes families/
    make_families.py PROGRAM    has that `troupe` train each, and loads the result in `transformers`

The models' tokens are bytes. Between them they use every kind of rotary positions and of window.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peer
import torch
import transformers as tf
from make_llamas import perturbed

HERE = Path(__file__).resolve().parent
TEXT = HERE / "text/sample.txt"
SEQ, SHORT_SEQ, BATCH, STEPS, LR = 37, 16, 3, 10, 3e-3
SHARED = {
    "vocab_size": 257,
    "hidden_size": 24,
    "intermediate_size": 19,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "max_position_embeddings": 80,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": ord("e"),
}
GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10}
LONGROPE = {"type": "longrope", "short_factor": [1, 1.3, 2], "long_factor": [1.5, 3, 7]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 20}

# Those in AS_VERSION_5 are rewritten by `transformers`, and the others stay as spelled here.
MODELS: dict[str, dict[str, Any]] = {
    "gemma3_text": {
        **GROUPED,
        "query_pre_attn_scalar": 7,
        "rope_theta": 300.0,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "sliding_window": 5,
        "sliding_window_pattern": 2,
    },
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 50},
    "gpt_neox-sequential": {
        "use_parallel_residual": False,
        "attention_bias": False,
        "rotary_pct": 0.35,
        "rotary_emb_base": 70,
    },
    "mistral": {
        **GROUPED,
        "sliding_window": 7,
        "rope_scaling": {"rope_type": "dynamic", "factor": 2.0},
    },
    "phi3": {
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 20,
        "rope_theta": 50.0,
        "rope_scaling": LONGROPE,
        "sliding_window": 11,
    },
    "qwen3": {
        **GROUPED,
        "attention_bias": True,
        "rope_theta": 50.0,
        "rope_scaling": YARN,
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 2,
    },
    "qwen3_5_text": {
        **GROUPED,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 7,
        "linear_value_head_dim": 5,
        "rms_norm_eps": 0.01,  # A head's result can be near zero, where a norm magnifies rounding.
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 50.0,
            "partial_rotary_factor": 0.6,
            "mrope_section": [1, 1, 1],
        },
    },
    "qwen3_moe": {
        **GROUPED,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
        "output_router_logits": True,
        "router_aux_loss_coef": 0.3,
    },
    "smollm3": {
        **GROUPED,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 6,
    },
}
AS_VERSION_5 = {"gemma3_text", "gpt_neox-sequential", "qwen3", "qwen3_moe"}

# Multimodal models: the family of each one's text, and its other settings.
TOWER = {"hidden_size": 8, "intermediate_size": 4, "patch_size": 2}
LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4, **TOWER}
QWEN_TOWER = {"depth": 1, "num_heads": 2, "out_hidden_size": 24, "num_position_embeddings": 4}
MULTIMODAL: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma3": ("gemma3_text", {"vision_config": LAYERS, "mm_tokens_per_image": 1}),
    "llava": ("mistral", {"vision_config": {"model_type": "clip_vision_model", **LAYERS}}),
    "mistral3": ("mistral", {"vision_config": {"model_type": "pixtral", **LAYERS}}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": {**TOWER, **QWEN_TOWER}}),
}


def settings_of(name: str) -> dict[str, Any]:
    if name not in MULTIMODAL:
        return {"model_type": name.partition("-")[0], **SHARED, **MODELS[name]}
    family, others = MULTIMODAL[name]
    tied = {"tie_word_embeddings": name in {"gemma3", "qwen3_5"}}
    text = {**settings_of(family), **tied}
    return {"model_type": name, "text_config": text, **tied, **others}


def auto_class(name: str) -> Any:
    return tf.AutoModelForImageTextToText if name in MULTIMODAL else tf.AutoModelForCausalLM


def load(folder: Path, as_stored: bool = False) -> Any:
    """Of a multimodal model, `transformers` may take only the text model, unless `as_stored`."""
    name = json.loads((folder / "config.json").read_text())["model_type"]
    auto = auto_class(name if as_stored or name != "qwen3_5" else "")
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    if any(report.values()):
        sys.exit(f"{folder}: {report}")
    model.generation_config.use_cache = False
    return model


def batches(seq: int) -> list[peer.Batch]:
    return peer.stream_batches(list(TEXT.read_bytes()), seq, BATCH)


def write(name: str, folder: Path) -> None:
    settings = json.dumps(settings_of(name))
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(settings + "\n")
    torch.manual_seed(0)
    model = auto_class(name).from_config(tf.AutoConfig.from_pretrained(folder))
    perturbed(model).half().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if name not in AS_VERSION_5:
        (folder / "config.json").write_text(settings + "\n")
    greedy = peer.greedy(load(folder), list(b"The ferry left"), 30)
    expected = {
        "short_loss": peer.mean_loss(load(folder), batches(SHORT_SEQ)),
        "greedy": greedy[: [*greedy, 0].index(0) + 1],  # A text of bytes ends at a NUL.
        "steps": peer.train(load(folder), batches(SEQ)[:STEPS], LR),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def check(program: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        data = [f"--data={TEXT}", f"--seq={SEQ}"]
        train = [program, "train", f"--model={folder}", *data, "--steps=3", f"--out={out}"]
        subprocess.run([*train, "--lr=0.01"], check=True, capture_output=True)
        evaluate = [program, "eval", f"--model={out}", *data, "--json"]
        own = json.loads(subprocess.run(evaluate, check=True, capture_output=True).stdout)["loss"]
        gap = abs(own - peer.mean_loss(load(Path(out), as_stored=True), batches(SEQ)))
    print(f"{folder.name}: the losses differ by {gap:.1e}")
    if gap > 1e-5:
        sys.exit(1)


def main() -> None:
    for name in [*MODELS, *MULTIMODAL]:
        folder = HERE / "families" / name
        if len(sys.argv) > 1:
            check(sys.argv[1], folder)
        else:
            shutil.rmtree(folder, ignore_errors=True)
            write(name, folder)


if __name__ == "__main__":
    main()
