"""Has PEFT write an adapter in each of its spellings, and records what it makes of them.

    make_adapters.py            writes adapters/
    make_adapters.py PROGRAM    has PEFT load what that `troupe` trains and merges

The bases are the tiny models in families/.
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
import peft
import torch
from make_families import HERE, LR, SEQ, SHORT_SEQ, TEXT, batches, load
from safetensors.torch import load_file, save_file

STEPS = 3
GROWN = {"grown", "grown_frozen"}
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "paths": (
        "qwen3",
        {
            "target_modules": ["model.layers.0.mlp.up_proj", "q_proj", "o_proj", "no_such_module"],
            "exclude_modules": ["layers.2.self_attn.o_proj"],
            "layers_to_transform": [1, 2],
            "modules_to_save": ["norm", "input_layernorm"],
        },
    ),
    "patterns": (
        "gpt_neox",
        {
            "target_modules": r".*layers\.[02]\.(?P<part>attention|mlp)\.(?!dense$)\w+(?<!act)",
            "exclude_modules": r".*\.0\.mlp\.dense_4h.*",
            "rank_pattern": {"query_key_value": 3, r"^gpt_neox\.layers\.2\.mlp\..*": 1},
            "alpha_pattern": {r"2\.attention.*": 9, ".*value": 1},
            "use_rslora": True,
        },
    ),
    "tables": ("gemma3_text", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
    "untied": ("gemma3_text", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
    "tied": (
        "gemma3_text",
        {
            "target_modules": ["v_proj"],
            "modules_to_save": ["embed_tokens"],
            "ensure_weight_tying": True,
        },
    ),
    "grown": (
        "qwen3",
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ),
    "grown_frozen": ("qwen3", {"target_modules": ["v_proj"]}),
    "experts": ("qwen3_moe", {"target_modules": "all-linear"}),
    "experts_singly": ("qwen3_moe", {"target_modules": ["q_proj"]}),
    "linear_attention": ("qwen3_5_text", {"target_modules": "all-linear"}),
    "with_vision": ("gemma3", {"target_modules": ["q_proj", "down_proj"]}),
}
NEW = [
    ("qwen3_moe", []),
    ("qwen3_moe", ["--lora-targets=gate,down_proj,layers.1.self_attn.q_proj"]),
    ("qwen3_moe", ["--lora-targets=q_proj", "--lora-modules-to-save=down_proj"]),
    ("qwen3_5_text", ["--lora-modules-to-save=norm,lm_head"]),
    ("gpt_neox", ["--lora-targets=embed_in,lm_head,dense"]),
    ("gemma3_text", ["--lora-modules-to-save=lm_head"]),
    ("gemma3", ["--lora-modules-to-save=norm"]),
    ("llava", []),
    ("qwen3_5", []),
]


def base_for(name: str) -> Any:
    base = load(HERE / "families" / ADAPTERS[name][0])
    if name in GROWN:
        base.resize_token_embeddings(260, mean_resizing=False)
    return base


def add_single_experts(folder: Path) -> None:
    """Adapters for each expert, as PEFT wrote them when each was a module."""
    weights = load_file(folder / "adapter_model.safetensors")
    for name, weight in load_file(HERE / "families/qwen3_moe/model.safetensors").items():
        if ".mlp." in name and name.endswith("_proj.weight"):
            module = "base_model.model." + name.removesuffix(".weight")
            weights[f"{module}.lora_A.weight"] = 0.2 * torch.randn(2, weight.shape[1])
            weights[f"{module}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 2)
    save_file(weights, folder / "adapter_model.safetensors")


def write(name: str, folder: Path) -> None:
    family, options = ADAPTERS[name]
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=5, task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(base_for(name), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    settings = json.loads((folder / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = family
    if name == "experts_singly":
        add_single_experts(folder)
        settings["target_modules"] += ["gate_proj", "up_proj", "down_proj"]
    (folder / "adapter_config.json").write_text(json.dumps(settings) + "\n")
    model = peft.PeftModel.from_pretrained(base_for(name), folder, is_trainable=True)
    expected = {
        "short_loss": peer.mean_loss(model, batches(SHORT_SEQ)),
        "steps": peer.train(model, batches(SEQ)[:STEPS], LR),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def check(program: str, label: str, model: Path, flags: list[str], base: Any) -> bool:
    def troupe(*words: str) -> str:
        command = [program, *words]
        return subprocess.check_output(command, cwd=HERE / "families", stderr=log, text=True)

    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        data, out, merged = (
            [f"--data={TEXT}", f"--seq={SEQ}"],
            f"{scratch}/out",
            f"{scratch}/merged",
        )
        troupe("train", f"--model={model}", *data, *flags, "--steps=3", "--lr=0.02", f"--out={out}")
        own = json.loads(troupe("eval", f"--model={out}", *data, "--json"))["loss"]
        models = [peft.PeftModel.from_pretrained(base, out)]
        if label != "with_vision":
            troupe("merge", f"--model={out}", f"--out={merged}")
            models.append(load(Path(merged)))
        gap = max(abs(own - peer.mean_loss(theirs, batches(SEQ))) for theirs in models)
    print(f"{label}: the losses differ by {gap:.1e}")
    return bool(gap < 1e-5)


def main() -> None:
    if len(sys.argv) == 1:
        shutil.rmtree(HERE / "adapters", ignore_errors=True)
        for name in ADAPTERS:
            write(name, HERE / "adapters" / name)
        return
    program = str(Path(sys.argv[1]).resolve())
    results = [check(program, n, HERE / "adapters" / n, [], base_for(n)) for n in ADAPTERS]
    for family, flags in NEW:
        base = HERE / "families" / family
        results.append(
            check(program, f"{family} {flags}", base, ["--lora-rank=2", *flags], load(base))
        )
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
