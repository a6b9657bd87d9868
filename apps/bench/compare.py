"""Runs Troupe and PyTorch in turn on the same work, on two cores, and prints how they compare.

    chat         LoRA on conversations, against `transformers` and PEFT without padding
    small, gpt2  speed and memory, against PyTorch's best eager pipeline and its best mode of all
    long         the same as small, at 1,024 tokens
    unet         speed of the U-Net example, against eager PyTorch
    qwen3_moe    chat, on a model of random weights with experts
    qwen3_5_text chat, on one with Gated DeltaNet
    formats      what --quantize and --precision bf16 do to the speed of chat
    generation   drawing 1 and 16 texts, against llama.cpp, whose programs must be on the path
    idle         each stage's idle share, with and without tied embeddings
    start        the time from the launch to the first step
    attention    how attention's memory grows from 512 to 1,024 tokens
    length       time and memory at ten times the usual length of sequence
    tcp          what TCP and TLS cost, in place of shared memory
    failures     what a killed node or driver costs
    slow-node    the speed after one of two nodes has dropped to a third of its own
    churn        the speed of LoRA when a node is killed every 30 s
    slow-links   the speed of chat over links of 100 Mbit/s and 20 ms
    scale        the driver's time and traffic per step, with 4, 16 and 64 nodes

Whole runs give the memory and choose PyTorch's finalists. The ratios of speed come from a final, in
which the contenders take one step each in turn. The first five need PyTorch in the Python that
runs this, and chat also needs `transformers` and PEFT, and downloads its model.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import chat
import elastic
import families
import generation
import runs
from race import Contender, best_two, print_table, race, spread
from turns import take_turns
from workloads import WORKLOADS

STEPS = {"small": 5, "gpt2": 2, "long": 2, "small-x10": 1}  # Timed in each run.
TURNS = {"chat": 8, "small": 12, "gpt2": 6, "long": 4}
Options = argparse.Namespace


def troupe(args: Options, workload: str, *flags: str, tied: bool = False) -> Contender:
    steps, everything = args.steps or STEPS[workload], ["--stages=2", "--threads=1", *flags]
    run = partial(runs.run_troupe, args.bin / "troupe", workload, steps, everything, tied)
    return Contender(" ".join(["Troupe", *flags]), run, everything)


def pytorch(args: Options, workload: str, name: str, *flags: str) -> Contender:
    steps = args.steps or STEPS[workload]
    everything = [*flags, "--keep-heap"]
    return Contender(
        f"PyTorch {name}", partial(runs.run_torch, workload, steps, everything), everything
    )


def pipelines(args: Options, workload: str) -> tuple[dict[str, Contender], list[Contender]]:
    """PyTorch's eager pipelines, cut by the times that their layers take here, and its compiled
    ones, cut by their FLOPs."""
    eager, compiled = {}, []
    for schedule, cuts in runs.json_from(runs.torch_command(workload, 1, ["cuts"])).items():
        flags = ["pipe", f"--schedule={schedule}"]
        name = f"{schedule}, cut at {' '.join(f'{cut:g}' for cut in cuts)}"
        eager[schedule] = pytorch(args, workload, name, *flags, "--split", *map(str, cuts))
        if schedule in ("1f1b", "interleaved"):  # Compiled, its ZB-V fails.
            compiled.append(pytorch(args, workload, f"{schedule}, compiled", *flags, "--compile"))
    return eager, compiled


def fma_limit(args: Options) -> float:
    """FLOP/s of two cores that are busy at once."""
    measure = partial(runs.kernel_counter, args.bin / "kernel_bench", "fma_limit")
    with ThreadPoolExecutor(2) as pool:
        return max(sum(pool.map(measure, ["flops"] * 2)) for _ in range(3))


def final(args: Options, workload: str, contenders: Sequence[Contender]) -> float:
    """Step by step in turn. Returns the first one's speed over that of the best of the others."""
    w, turns = WORKLOADS[workload], args.turns or TURNS[workload]
    limit = fma_limit(args)
    with tempfile.TemporaryDirectory() as folder:
        commands = [
            runs.troupe_command(args.bin / "troupe", workload, turns, c.flags, Path(folder))
            if c.name.startswith("Troupe")
            else runs.torch_command(workload, turns, [*c.flags, "--report-steps"])
            for c in contenders
        ]
        taken = take_turns(commands, turns)
    seconds = [[step.seconds for step in steps[runs.WARMUP :]] for steps in taken]
    limit = max(limit, fma_limit(args))

    title = f"{turns} steps each, in turn"
    print(f"{title:<44}{'tokens/s':<24}{'ratio':<22}of {limit / 1e9:.0f} GFLOP/s")
    medians = []
    for contender, steps in zip(contenders, seconds, strict=True):
        speeds = [w.batch * w.seq / step for step in steps]
        ratios = [step / first for step, first in zip(steps, seconds[0], strict=True)]
        medians.append(statistics.median(ratios))
        share = statistics.median(speeds) * sum(w.unit_flops()) / limit
        print(
            f"{contender.name:<44}{spread(speeds, '.0f'):<24}{spread(ratios, '.2f'):<22}{share:.0%}"
        )
    return min(medians[1:])


def print_idle(label: str, own: Contender) -> None:
    stages = zip(*(run.idle for run in own.runs), strict=True)
    print(f"idle share of each stage, {label}: {', '.join(spread(s, '.1%') for s in stages)}")


def against_every_mode(workload: str, args: Options) -> None:
    own = troupe(args, workload)
    eager, others = pipelines(args, workload)
    single, ddp = ("single", "--threads=2", "--microbatches=1"), ("ddp", "--microbatches=2")
    others += [
        pytorch(args, workload, "one process", *single),
        pytorch(args, workload, "one process, compiled", *single, "--compile"),
        pytorch(args, workload, "data parallel, compiled", *ddp, "--compile"),
    ]
    race([list(eager.values()), [own], others], args.rounds)
    print_table([own, *eager.values(), *others], "tokens/s")
    pipeline = final(args, workload, [own, *best_two(eager.values())])
    best = min(pipeline, final(args, workload, [own, *best_two(others)]))
    print(f"speed over PyTorch's best eager pipeline: {pipeline:.2f}")
    print(f"speed over its best mode of any kind: {best:.2f}")
    # Keeping its heap makes PyTorch faster, but may make it larger.
    trimmed = runs.run_torch(workload, 1, ["pipe", "--schedule=1f1b"]).peak_mib
    least = min(trimmed, eager["1f1b"].peak_mib())
    print(f"MiB of its 1f1b when it gives freed memory back: {trimmed:.0f}")
    print(f"memory over that of its smaller 1f1b: {own.peak_mib() / least:.2f}")
    print_idle(workload, own)


def unet(args: Options) -> None:
    own = Contender("Troupe", partial(runs.run_troupe_unet, args.bin / "unet"))
    peers = [
        Contender("PyTorch", partial(runs.run_torch_unet, [])),
        Contender("PyTorch, channels last", partial(runs.run_torch_unet, ["--channels-last"])),
    ]
    race([[own], peers], args.rounds)
    print_table([own, *peers], "images/s")


def idle(args: Options) -> None:
    for workload in ("small", "gpt2"):
        untied, tied = troupe(args, workload), troupe(args, workload, tied=True)
        race([[untied], [tied]], args.rounds)
        print_idle(f"{workload} at {untied.speed():.0f} tokens/s", untied)
        print_idle(f"{workload}, tied, at {tied.speed():.0f} tokens/s", tied)


def start(args: Options) -> None:
    launch = partial(
        runs.run_troupe, args.bin / "troupe", "small", 1, ["--stages=2", "--threads=1"]
    )
    seconds = [launch().start_s for _ in range(args.rounds)]
    print(f"seconds from the launch to the first step of small: {spread(seconds, '.2f')}")


def attention(args: Options) -> None:
    short, long = (
        runs.kernel_counter(args.bin / "kernel_bench", f"causal_attention/{tokens}", "bytes")
        for tokens in (512, 1024)
    )
    print(f"MiB for a forward and a backward pass: {short / 2**20:.2f} and {long / 2**20:.2f}")
    print(f"growth from 512 to 1,024 tokens: {long / short:.2f}")


def length(args: Options) -> None:
    usual, longer = troupe(args, "small"), troupe(args, "small-x10")
    race([[usual], [longer]], args.rounds)
    for workload, own in (("small", usual), ("small-x10", longer)):
        tokens = WORKLOADS[workload].seq
        print(f"{tokens} tokens: {own.speed():.0f} tokens/s, {own.peak_mib():.0f} MiB")


def tcp(args: Options) -> None:
    shared, networked = troupe(args, "small"), troupe(args, "small", "--transport=tcp")
    print(f"speed lost: {1 - 1 / final(args, 'small', [shared, networked]):.1%}")


def compare_family(family: str, args: argparse.Namespace) -> None:
    families.compare(family, args.bin / "troupe", args.text, args.turns or 6)


def on_nodes(name: str, args: Options) -> None:
    elastic.COMPARISONS[name](args.bin / "troupe")


COMPARISONS: dict[str, Callable[[Options], None]] = {
    "chat": lambda args: chat.compare(args.bin / "troupe", args.text, args.turns or TURNS["chat"]),
    "small": partial(against_every_mode, "small"),
    "gpt2": partial(against_every_mode, "gpt2"),
    "long": partial(against_every_mode, "long"),
    "unet": unet,
    "generation": lambda args: generation.compare(args.bin / "troupe", args.rounds),
    **{family: functools.partial(compare_family, family) for family in families.SETTINGS},
    "formats": lambda args: chat.compare_formats(
        args.bin / "troupe", args.text, args.turns or TURNS["chat"]
    ),
    "idle": idle,
    "start": start,
    "attention": attention,
    "length": length,
    "tcp": tcp,
    **{name: partial(on_nodes, name) for name in elastic.COMPARISONS},
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("use at least 1")
    return int(text)


def preload(library: Path) -> None:
    """Into every contender, by a descriptor, since LD_PRELOAD takes no path with a space."""
    if not library.exists():
        raise SystemExit(f"bench: there is no {library}; ./run bench builds it")
    path = f"/proc/{os.getpid()}/fd/{os.open(library, os.O_RDONLY)}"
    os.environ["LD_PRELOAD"] = f"{path} {os.environ.get('LD_PRELOAD', '')}"


def check_mkl() -> None:
    """A new MKL may ask for the vendor in another way, which would flatter Troupe unnoticed."""
    product = [sys.executable, "-c", "import torch; torch.eye(64) @ torch.eye(64)"]
    lines = runs.output_of(product, {**os.environ, "MKL_VERBOSE": "1"})
    if "Intel(R) Architecture processors" in "".join(line for line, _, _ in lines):
        raise SystemExit(
            "bench: PyTorch's MKL uses its generic kernels in spite of the preloaded library; "
            "update apps/bench/mkl_any_vendor.cpp, or accept that with --stock-mkl"
        )


def main() -> None:
    form = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("./run bench", description=__doc__, formatter_class=form)
    parser.add_argument("names", nargs="*", metavar="COMPARISON", help="by default, all")
    parser.add_argument("--rounds", type=positive, default=2, help="runs of the leading contenders")
    parser.add_argument("--steps", type=positive, help="timed steps per run of a language model")
    parser.add_argument("--turns", type=positive, help="steps that the finalists take in turn")
    parser.add_argument("--text", type=Path, help="what to make chats of (default: the manual)")
    parser.add_argument("--stock-mkl", action="store_true", help="let MKL slow PyTorch down on AMD")
    parser.add_argument("--bin", type=Path, default=runs.HERE.parents[1] / "build/bin")
    args = parser.parse_args()
    names = args.names or list(COMPARISONS)
    if unknown := [name for name in names if name not in COMPARISONS]:
        parser.error(f"there is no comparison '{unknown[0]}'; use {', '.join(COMPARISONS)}")
    if {"small", "gpt2", "long", "unet"} & set(names) and not importlib.util.find_spec("torch"):
        parser.error(f"{sys.executable} has no PyTorch; set PEER_PYTHON to a Python that does")
    if {"chat", *families.SETTINGS} & set(names) and not importlib.util.find_spec("peft"):
        parser.error(f"{sys.executable} has no PEFT; set PEER_PYTHON to a Python that does")

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # Every contender inherits it.
    if not args.stock_mkl:
        preload(args.bin / "libmkl_any_vendor.so")
        if importlib.util.find_spec("torch"):
            check_mkl()
    try:
        for name in names:
            print(f"\n== {name}", flush=True)
            COMPARISONS[name](args)
    except (runs.RunError, FileNotFoundError) as error:
        raise SystemExit(f"bench: {error}") from None


if __name__ == "__main__":
    main()
