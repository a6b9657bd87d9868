"""Published chat templates give the ids of `apply_chat_template`, or an error."""

from __future__ import annotations

import json
import subprocess
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import transformers
from common import command, expect

Conversation = dict[str, Any]
TOOL = {
    "name": "hours",
    "description": "When the café is open",
    "parameters": {
        "type": "object",
        "properties": {"day": {"type": "string", "description": "A weekday"}},
        "required": ["day"],
    },
}
CALL = {"name": "hours", "arguments": {"day": "Friday"}}
CALL_ID = "a1b2c3d4e"


def turn(role: str, content: str, **more: object) -> dict[str, object]:
    return {"role": role, "content": content, **more}


# Each answer has a word in capitals, and so has each message that must not be learned.
ASKED = [turn("user", "Where is the QUAY?"), turn("assistant", "BEHIND the café.")]
AGAIN = [turn("user", "And the FERRY?"), turn("assistant", "\nLEFT of it, at 6:45.\n")]
CONVERSATIONS: dict[str, Conversation] = {
    "single turn": {"messages": ASKED},
    "several turns": {"messages": [*ASKED, *AGAIN]},
    "system message": {"messages": [turn("system", "Be BRIEF."), *ASKED, *AGAIN]},
    "tool call": {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": [
            ASKED[0],
            turn(
                "assistant", "", tool_calls=[{"id": CALL_ID, "type": "function", "function": CALL}]
            ),
            turn("tool", "NINE to five", name="hours", tool_call_id=CALL_ID),
            ASKED[1],
            *AGAIN,
        ],
    },
}
LEARNED, NOT_LEARNED = ("BEHIND", "LEFT"), ("QUAY", "FERRY", "BRIEF", "NINE")


def tokenize(line: str, **flags: object) -> list[int] | None:
    result = subprocess.run(command(line, **flags), capture_output=True, text=True, check=False)
    return json.loads(result.stdout) if result.returncode == 0 else None


def verdict(
    model: str, tokenizer: Any, template: Path, record: Conversation, data: Path
) -> str | None:
    """None if the peer itself cannot render the conversation."""
    render = partial(
        tokenizer.apply_chat_template,
        tools=record.get("tools"),
        chat_template=template.read_text(),
        tokenize=False,
    )
    messages = record["messages"]
    try:
        text = render(messages)
    except Exception:  # A template may raise anything.
        return None
    data.write_text(json.dumps(record))
    flags = {"model": model, "data": data, "chat-template": template}
    ids = tokenize("tokenize", **flags)
    if ids is None:
        return "refused"
    if ids != tokenizer(text, add_special_tokens=False).input_ids:
        return "other ids"
    labels = tokenize("tokenize --labels", **flags) or []
    learned = tokenizer.decode([label for label in labels if label >= 0])
    is_right = all((word in learned) == (word in text) for word in LEARNED)
    if "endgeneration" not in template.read_text() and "BEHIND" in text:
        # What the template writes to open a turn is not the model's to write.
        earlier = messages[: messages.index(ASKED[1])]
        prompt = render(earlier, add_generation_prompt=True).removeprefix(render(earlier)).strip()
        runs = [
            tokenizer.decode(list(run))
            for is_learned, run in groupby(labels, lambda label: label >= 0)
            if is_learned
        ]
        is_right &= not (prompt and any(prompt in run for run in runs if "BEHIND" in run))
    return (
        "same" if is_right and not any(word in learned for word in NOT_LEARNED) else "other labels"
    )


def check(model: str, templates: list[Path], folder: Path) -> None:
    # AutoTokenizer may choose a class that overrides the steps in tokenizer.json.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    tokenizer.save_pretrained(folder / "model")  # Spares each run its requests to the Hub.
    runnable, agreeing, wrong = 0, 0, 0
    for template in templates:
        verdicts = {
            name: verdict(str(folder / "model"), tokenizer, template, record, folder / "chat.jsonl")
            for name, record in CONVERSATIONS.items()
        }
        compared = {name: found for name, found in verdicts.items() if found is not None}
        if odd := {name: found for name, found in compared.items() if found != "same"}:
            print(f"      {template.name}: {odd}", flush=True)
        runnable += bool(compared)
        agreeing += bool(compared) and not odd
        wrong += any(found.startswith("other") for found in odd.values())
    expect(agreeing >= 0.95 * runnable > 0, f"{agreeing} of {runnable} templates agree")
    expect(wrong == 0, f"{wrong} templates give other ids or labels without an error")
