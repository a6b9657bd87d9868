"""Compares Troupe with PyTorch, `transformers`, `tokenizers` and PEFT on published models."""

from __future__ import annotations

import argparse
import importlib.resources
import sys
import tempfile
from pathlib import Path

import check_gguf
import check_memory
import check_models
import check_serving
import check_templates
import check_tokens
import transformers
from common import ROOT, failures

MODELS = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PARTS = ["models", "tokens", "templates", "memory", "gguf", "serving"]


def main() -> None:
    parser = argparse.ArgumentParser("./run test real", description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="prose (default: Troupe's manual)")
    parser.add_argument("--model", action="append", help=f"(default: {', '.join(MODELS)})")
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument(
        "--characters",
        type=int,
        default=30_000,
        help="how much of the text the models see, or 0 for all (default: %(default)s)",
    )
    parser.add_argument(
        "--templates", type=Path, help="a folder of .jinja chat templates (default: TRL's)"
    )
    flags = parser.parse_args()
    files = [flags.text] if flags.text else sorted(ROOT.glob("docs/*.md"))
    prose = "".join(path.read_text("utf-8-sig") for path in files)
    models, parts = flags.model or MODELS, flags.only or PARTS
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            if part == "models":
                for model in models:
                    check_models.check(model, prose[: flags.characters or None], Path(folder))
            elif part == "tokens":
                check_tokens.check(models, prose, Path(folder))
            elif part == "templates":
                shelf = flags.templates or Path(str(importlib.resources.files("trl")))
                check_templates.check(models[-1], sorted(shelf.rglob("*.jinja")), Path(folder))
            elif part == "gguf":
                check_gguf.check(models[-1], Path(folder))
            elif part == "serving":
                check_serving.check(models[-1])
            else:
                check_memory.check(prose, Path(folder))
    sys.exit(f"{len(failures)} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
