"""Checks that the simulator's histories catch bugs: plant_bugs.py BUILD_FOLDER.

It plants one bug at a time in the driver's source, rebuilds, and expects a history to fail. The
source is restored afterwards.
"""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "pipeline/src"

# Each is a description, a file, and a text with what replaces it.
BUGS = [
    (
        "a step commits while a checkpoint still reads the old weights",
        "driver/driver.cpp",
        " && !writer_.holds_back_update()",
        "",
    ),
    (
        "a checkpoint that was cancelled counts as written",
        "driver/driver.cpp",
        "if (!result.is_published) return;",
        "if (result.error) return;",
    ),
    (
        "a failed pass stays in the journal",
        "driver/driver.cpp",
        "if (!deployment_->has_gradients()) journal_.drop_gradients();",
        "",
    ),
    (
        "a checkpoint refers to a frozen weight that a load has replaced",
        "driver/driver.cpp",
        "note_load(call);",
        "",
    ),
    (
        "answers from an earlier epoch are counted",
        "deployment/deployment.hpp",
        "epoch == epoch_ && round_",
        "epoch <= epoch_ && round_",
    ),
    (
        "a cut link is not probed",
        "driver/driver_recovery.cpp",
        "(is_cut || (state && state->from != 0))",
        "(!is_cut)",
    ),
    (
        "a load leaves its tensors under their old keys",
        "deployment/deployment.cpp",
        "version_.origins[spec_->positions.at(item.name)] = version_.id;",
        "static_cast<void>(item);",
    ),
    (
        "old backups are never freed",
        "deployment/backups.cpp",
        "retain_only(complete_);",
        "",
    ),
]


def first_failure(build: str) -> str | None:
    subprocess.run(["cmake", "--build", build, "--target", "simulator_tests"], check=True)
    command = [f"{build}/bin/simulator_tests", "--gtest_filter=Histories.Thousands*"]
    output = subprocess.run(command, check=False, capture_output=True, text=True).stdout
    found = re.search(r"TROUPE_TEST_SEED=.*", output)
    return found[0] if found else None


def main() -> None:
    missed = 0
    for description, name, right, wrong in BUGS:
        path = SOURCES / name
        source = path.read_text()
        if source.count(right) != 1:
            sys.exit(f"{name} no longer has exactly one '{right}'")
        try:
            path.write_text(source.replace(right, wrong))
            failure = first_failure(sys.argv[1])
        finally:
            path.write_text(source)
        print(f"{description}: {failure or 'NOT CAUGHT'}", flush=True)
        missed += failure is None
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
