#!/usr/bin/env python3
"""Checks and times the CUDA backend, in under ten minutes.

The exit status is 0 if nothing failed, 1 if something did, and 77 if there is no GPU to use.
"""

import argparse
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
MOE, TESTS = str(HERE / "bin/moe"), str(HERE / "bin/gpu_test")
PEERS = [sys.executable, str(HERE / "peers.py")]
MOST_SECONDS = 600
NO_GPU = 77


@dataclass
class Step:
    """Its commands run at the same time."""

    name: str
    commands: list[list[str]]
    # A program that ends well without printing this has done nothing.
    proof: str
    environment: dict[str, str] = field(default_factory=dict)
    lacks: str | None = None
    shows_output: bool = False
    # A failure that prints this is the machine's, and counts as skipped.
    refusal: str | None = None


type Stage = tuple[int, list[Step]]  # A limit in seconds, and steps that share the GPU.

PASSED_TESTS = r"\[  PASSED  \] [1-9]"
AS_AMPERE = {"MOE_AMPERE_GEMM": "1"}


def tests(pattern: str) -> list[str]:
    return [TESTS, f"--gtest_filter={pattern}"]


def sanitizer_steps() -> list[Step]:
    program = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    memcheck = ["--tool=memcheck"]
    # A report from inside CUTLASS would fail the step, and is not ours to fix.
    racecheck = ["--tool=racecheck", "--kernel-name-exclude", "kns=cutlass"]
    return [
        Step(
            name,
            [[program or "", "--error-exitcode=1", *options, *tests("Tour.*")]],
            PASSED_TESTS,
            environment,
            None if program else "compute-sanitizer",
            refusal="Device not supported",
        )
        for name, options, environment in (
            ("memcheck", memcheck, {}),
            ("memcheck with Ampere's GEMMs", memcheck, AS_AMPERE),
            ("racecheck", racecheck, {}),
        )
    ]


def missing(*modules: str) -> str | None:
    return next((name for name in modules if importlib.util.find_spec(name) is None), None)


def stages() -> list[Stage]:
    """The most telling come first, and the timings have the GPU to themselves."""
    shards, compilers = 4, 8
    smoke = [tests("Gemm.*:Formats.*:Tour.*")]
    sharded = [["env", f"GTEST_SHARD_INDEX={i}", *tests("-Memory.*")] for i in range(shards)]
    compiling = [[*PEERS, "--compile-liger", str(i), str(compilers)] for i in range(compilers)]
    no_torch = missing("torch", "transformers")
    no_liger = no_torch or missing("liger_kernel")
    pytest = [sys.executable, "-m", "pytest", "-pno:cacheprovider", str(HERE / "tests/test_gpu.py")]
    bench = [MOE, "bench", f"--config={HERE / 'a.json'}", "--backend=cuda"]

    def timing(name: str, weights: str, tokens: str, *flags: str) -> Step:
        command = [*bench, f"--weights={weights}", f"--tokens={tokens}", *flags]
        return Step(name, [command], tokens.rsplit(",")[-1], shows_output=True)

    checks = [
        Step("matrix and device tests", sharded, PASSED_TESTS, {"GTEST_TOTAL_SHARDS": str(shards)}),
        Step("commands", [["bash", str(HERE / "tests/commands_test.sh"), MOE]], "All passed"),
        Step("compiling Liger", compiling, "Compiled", lacks=no_liger),
    ]
    return [
        (20, [Step("smoke test", smoke, PASSED_TESTS)]),
        (20, [Step("smoke test with Ampere's GEMMs", smoke, PASSED_TESTS, AS_AMPERE)]),
        (30, [timing("forward in bf16", "bf16", "1,2,4,8,16,32,64,256,8192,32768")]),
        (40, [timing("forward in int4", "int4", "1,16,64,256,8192")]),
        (25, [timing("forward and backward", "bf16", "8192,32768", "--backward")]),
        (130, checks),
        (10, [Step("running out of memory", [tests("Memory.*")], PASSED_TESTS)]),
        (75, [Step("Python tests", [pytest], r"\d+ passed", lacks=no_torch)]),
        (160, [Step("peers and targets", [PEERS], "Targets", lacks=no_torch, shows_output=True)]),
        (60, sanitizer_steps()),
    ]


class Runner:
    def __init__(self, log: Path, temporary: str) -> None:
        self.log = log
        self.writing = threading.Lock()
        self.outcomes: Counter[str] = Counter()
        self.running: set[int] = set()
        self.environment = os.environ | {
            "MOE_PYTHON": sys.executable,
            "MOE_TEST_BACKEND": "cuda",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")])
            ),
            "PYTHONUNBUFFERED": "1",
            "TEST_TMPDIR": temporary,
            "TRITON_CACHE_DIR": f"{temporary}/triton",
        }

    def execute(self, step: Step, index: int, seconds: int) -> tuple[str | None, str]:
        """What went wrong with one of the step's commands, if anything, and its output."""
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                step.commands[index],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**self.environment, **step.environment},
                start_new_session=True,
            )
            self.running.add(process.pid)
            try:
                problem = f"exit status {process.returncode}" if process.wait(seconds) else None
            except subprocess.TimeoutExpired:
                self.end(process.pid)
                problem = f"not done in {seconds} s"
            self.running.discard(process.pid)
            output.seek(0)
            text = output.read().decode(errors="replace")
        self.write(f"-- {step.name}: {shlex.join(step.commands[index])}\n{text}")
        if problem is None and not re.search(step.proof, text):
            problem = "it did nothing"
        return problem, text

    @staticmethod
    def end(group: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)

    def interrupt(self, *_: object) -> None:
        for group in list(self.running):
            self.end(group)
        os._exit(1)

    def run(self, step: Step, seconds: int) -> None:
        if step.lacks is not None:
            return self.report(step, "skipped", f"no {step.lacks}")
        start = time.monotonic()
        with ThreadPoolExecutor(len(step.commands)) as pool:
            indices = range(len(step.commands))
            results = list(pool.map(lambda index: self.execute(step, index, seconds), indices))
        for problem, text in results:
            if step.shows_output or problem:
                print(text if step.shows_output else text[-2000:], flush=True)
        problems = [problem for problem, _ in results if problem]
        if problems and step.refusal and all(step.refusal in text for _, text in results):
            return self.report(step, "skipped", step.refusal)
        if problems:
            return self.report(step, "failed", ", ".join(problems))
        return self.report(step, "passed", f"{time.monotonic() - start:.0f} s")

    def report(self, step: Step, outcome: str, detail: str) -> None:
        self.outcomes[outcome] += 1
        line = f"== {step.name}: {outcome} ({detail})"
        self.write(line)
        print(f"{line}\n", end="", flush=True)  # In one write: steps end at the same time.

    def write(self, text: str) -> None:
        with self.writing, self.log.open("a") as log:
            print(text, file=log)

    def run_stage(self, seconds: int, steps: list[Step]) -> None:
        with ThreadPoolExecutor(len(steps)) as pool:
            list(pool.map(lambda step: self.run(step, seconds), steps))

    def finds_gpu(self, seconds: int) -> bool:
        """Any failure but the want of a GPU is left for the steps to show."""
        probe = Step("finding a GPU", [[MOE, "run", "--backend=cuda"]], "")
        problem, text = self.execute(probe, 0, seconds)
        absent = problem is not None and 'the backend "cuda" needs' in text
        if absent:
            print(text.strip())
        return not absent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, default=Path("logs"), help="a folder for run.log")
    logs = parser.parse_args().logs
    logs.mkdir(parents=True, exist_ok=True)
    log = logs / "run.log"
    sys.path.insert(0, str(HERE / "site"))
    starts = [
        Step("the command starts", [[MOE, "list"]], r"\n *cuda "),
        Step("the test program starts", [[TESTS, "--gtest_list_tests"]], r"Tour\."),
    ]
    planned, first_seconds = stages(), 10
    assert 2 * first_seconds + sum(seconds for seconds, _ in planned) < MOST_SECONDS
    with tempfile.TemporaryDirectory() as temporary:
        runner = Runner(log, temporary)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, runner.interrupt)
        runner.run_stage(first_seconds, starts)
        has_gpu = runner.finds_gpu(first_seconds)
        for seconds, steps in planned:
            for step in steps:
                step.lacks = step.lacks if has_gpu else "GPU"
            runner.run_stage(seconds, steps)
    counts = (f"{runner.outcomes[word]} {word}" for word in ("passed", "failed", "skipped"))
    print(f"{', '.join(counts)}; all output is in {log}")
    return 1 if runner.outcomes["failed"] else 0 if has_gpu else NO_GPU


if __name__ == "__main__":
    sys.exit(main())
