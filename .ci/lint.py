"""Checks the format and runs the linters: lint.py BUILD_FOLDER [PATH...].

clang-tidy is slow, so a translation unit that passed is not checked again until a file that it
includes, its compile command, the configuration or clang-tidy itself has changed.
"""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "troupe"
PYTHON_TOOLS = ["ruff==0.17.8", "mypy==2.5.0"]
JOBS = len(os.sched_getaffinity(0))


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def passes(*command: str | Path) -> bool:
    """Runs a check, and shows its output only if it fails."""
    result = subprocess.run(command, check=False, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def project_files(paths: list[str]) -> list[Path]:
    listed = output_of("git", "ls-files", "-z", "-co", "--exclude-standard", "--", *paths)
    return [ROOT / name for name in listed.split("\0") if (ROOT / name).is_file()]


@cache
def digest(path: Path) -> str:
    """The same in every checkout, although generated sources name the checkout's folder."""
    return hashlib.sha256(path.read_bytes().replace(bytes(ROOT), b"")).hexdigest()


def translation_units(build: Path) -> dict[str, tuple[set[Path], str]]:
    """Each unit's input files, and a hash of everything that clang-tidy's verdict depends on."""
    database = build / "compile_commands.json"
    # Not nvcc's unit: clang-tidy sees the kernels as the emulator compiles them.
    entries = [
        entry
        for entry in json.loads(database.read_text())
        if Path(entry["file"]).exists() and not entry["file"].endswith("/kernels.cu")
    ]
    gcc_headers = output_of("g++", "-print-file-name=include").strip()  # For omp.h.
    for entry in entries:
        entry["command"] += f" -idirafter {gcc_headers}"
    commands = {entry["file"]: entry["command"].replace(str(ROOT), "") for entry in entries}
    database = build / "linted" / database.name  # Without sources that only a build generates.
    database.parent.mkdir(exist_ok=True)
    database.write_text(json.dumps(entries))

    scan = output_of(
        "clang-scan-deps-22", "-format=experimental-full", f"-compilation-database={database}"
    )
    version = output_of("clang-tidy-22", "--version")
    units = {}
    for unit in json.loads(scan)["translation-units"]:
        name = unit["commands"][0]["input-file"]
        inputs = [Path(path).resolve() for path in unit["commands"][0]["file-deps"]]
        contents = sorted(digest(path) for path in [*inputs, ROOT / ".clang-tidy"])
        text = " ".join([version, commands[name], *contents])
        units[name] = set(inputs), hashlib.sha256(text.encode()).hexdigest()
    return units


def check_cpp(build: Path, files: list[Path]) -> bool:
    code = {path for path in files if path.suffix in {".cpp", ".hpp", ".inc", ".cu", ".cuh"}}
    if not code:
        return True
    if not passes("clang-format-19", "--dry-run", "--Werror", *code):
        return False

    units = translation_units(build)
    compiled_as_cpp = {path for path in code if path.parent != ROOT / "gpu/src/nvcc"}
    if not any("troupe_gpu_host" in name or "/gpu/src/" in name for name in units):  # No CUDA here.
        compiled_as_cpp = {path for path in code if "gpu" not in path.relative_to(ROOT).parts}
    if unused := compiled_as_cpp.difference(*(inputs for inputs, _ in units.values())):
        print(f"lint: nothing compiles {', '.join(map(str, unused))}")
        return False
    passed = CACHE / "tidy"
    passed.mkdir(parents=True, exist_ok=True)
    stamps = {name: passed / key for name, (inputs, key) in units.items() if inputs & code}
    due = [name for name, stamp in stamps.items() if not stamp.exists()]
    due.sort(key=lambda name: len(units[name][0] & code), reverse=True)  # The longest first.
    print(f"lint: clang-tidy on {len(due)} of {len(stamps)} units", flush=True)

    def tidy(name: str) -> bool:
        flags = ["--extra-arg=-Wno-unknown-warning-option"]  # The commands are written for GCC.
        if "/emulator.dir/" in name or "/gpu/emulator/" in name:  # It defines NVIDIA's functions.
            flags.append("--checks=-readability-inconsistent-declaration-parameter-name")
        clean = passes("clang-tidy-22", "--quiet", *flags, "-p", build / "linted", name)
        if clean:
            stamps[name].touch()
        return clean

    with ThreadPoolExecutor(JOBS) as pool:
        return all(list(pool.map(tidy, due)))


def python_tools() -> Path:
    home = CACHE / "-".join(PYTHON_TOOLS).replace("==", "")
    if not (home / "ready").exists():
        print(f"lint: installing {' '.join(PYTHON_TOOLS)} into {home}", flush=True)
        venv.create(home, clear=True, with_pip=True)
        output_of(home / "bin/pip", "install", "--quiet", *PYTHON_TOOLS)
        (home / "ready").touch()
    return home / "bin"


def check_python(files: list[Path]) -> bool:
    scripts = [path for path in files if path.suffix == ".py"]
    if not scripts:
        return True
    tools = python_tools()
    return (
        passes(tools / "ruff", "format", "--check", *scripts)
        & passes(tools / "ruff", "check", *scripts)
        & passes(tools / "mypy", *scripts)
    )


def main() -> None:
    os.chdir(ROOT)
    files = project_files(sys.argv[2:])
    clean = check_python(files) & check_cpp(ROOT / sys.argv[1], files)
    print("lint: clean" if clean else "lint: failed")
    sys.exit(0 if clean else 1)


if __name__ == "__main__":
    main()
