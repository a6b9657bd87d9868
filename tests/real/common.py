"""Running `troupe`, and keeping score."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
TROUPE = ROOT / "build/bin/troupe"
failures: list[str] = []


def command(line: str, **flags: object) -> list[str]:
    """`line` is split at spaces, and each keyword becomes a flag with its value."""
    named = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    return [str(TROUPE), *line.split(), *named]


def troupe(line: str, **flags: object) -> Any:
    """What the command prints, as JSON."""
    result = subprocess.run(command(line, **flags), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"troupe {line} failed:\n{result.stderr}")
    return json.loads(result.stdout or "null")


def expect(passed: bool, claim: str) -> None:
    print(f"{'ok  ' if passed else 'FAIL'}  {claim}", flush=True)
    if not passed:
        failures.append(claim)


def expect_near(what: str, ours: float, theirs: float, tolerance: float = 1e-4) -> None:
    gap = abs(ours - theirs)
    expect(gap <= tolerance, f"{what}: {ours:.6f}, {gap:.1e} from the peer's")
