"""Writes dpo/: ranked answers, and what TRL's DPOTrainer makes of them with the tiny Qwen2."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

HERE = Path(__file__).resolve().parent
MODEL = HERE / "qwen2"
STEPS, BATCH, LR, BETA = 10, 2, 1e-3, 0.3
RANKINGS = [
    ("When does the ferry leave?", "At 6:45.", "Whenever it likes, or not at all."),
    ("Who marked the chart?", "The keeper did, in pencil.", "The gulls did."),
    ("And the tide?", "It turns at noon.", "No idea."),
    ("Is there a café on board?", "Yes, on the upper deck.", "Yes, under the keel."),
    ("May I bring a bicycle?", "Of course.", "Ask somebody else about that."),
    ("Where is the harbour?", "Past the lighthouse.", "Near."),
]


def records(form: str) -> list[dict[str, Any]]:
    def turn(role: str, text: str) -> object:
        return [{"role": role, "content": text}] if form == "chat" else f" {text}"

    return [
        {
            "prompt": turn("user", prompt),
            "chosen": turn("assistant", chosen),
            "rejected": turn("assistant", rejected),
        }
        for prompt, chosen, rejected in RANKINGS
    ]


class InOrder(trl.DPOTrainer):
    def _get_train_sampler(self, *_: object) -> Any:
        return torch.utils.data.SequentialSampler(self.train_dataset)


def train(rows: list[dict[str, Any]]) -> list[dict[str, float]]:
    """With the optimizer of `troupe train`, at a steady rate and without weight decay."""
    model, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        for _ in range(2)
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.DPOConfig(
            folder,
            beta=BETA,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            learning_rate=LR,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            logging_steps=1,
            save_strategy="no",
            bf16=False,
            use_cpu=True,
            report_to="none",
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        data = datasets.Dataset.from_list(rows)
        trainer = InOrder(
            model, reference, settings, train_dataset=data, processing_class=tokenizer
        )
        trainer.train()
    names = {"loss": "loss", "grad_norm": "grad_norm", "reward_margin": "rewards/margins"}
    steps = trainer.state.log_history[:STEPS]
    return [{ours: step[theirs] for ours, theirs in names.items()} for step in steps]


def main() -> None:
    (HERE / "dpo").mkdir(exist_ok=True)
    expected = {}
    for form in ("chat", "raw"):
        rows = records(form)
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (HERE / f"dpo/{form}.jsonl").write_text(lines)
        expected[form] = train(rows)
    (HERE / "dpo/expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
