#!/usr/bin/env python3
"""Checks and times the CUDA backend, in at most eight minutes.

The exit status is 0 if nothing failed, 1 if something did, and 77 if there is no GPU to use.
"""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
MOE, TESTS = str(HERE / "bin/moe"), str(HERE / "bin/gpu_test")
PEERS = [sys.executable, str(HERE / "peers.py")]
MOST_SECONDS = 480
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


type Stage = tuple[int, list[Step]]  # A limit in seconds, and steps that share the GPU.

PASSED_TESTS = r"\[  PASSED  \] [1-9]"


def sanitizer_steps() -> list[Step]:
    program = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    command = [program or "", "--error-exitcode=1"]
    return [
        Step(
            f"{tool}{suffix}",
            [[*command, f"--tool={tool}", TESTS, "--gtest_filter=Tour.*"]],
            PASSED_TESTS,
            environment,
            None if program else "compute-sanitizer",
        )
        for tool in ("memcheck", "racecheck")
        for suffix, environment in (("", {}), (" with Ampere's GEMMs", {"MOE_AMPERE_GEMM": "1"}))
    ]


def missing(*modules: str) -> str | None:
    return next((name for name in modules if importlib.util.find_spec(name) is None), None)


def stages() -> list[Stage]:
    shards, compilers = 4, 8
    tests = [
        ["env", f"GTEST_SHARD_INDEX={shard}", TESTS, "--gtest_filter=-Memory.*"]
        for shard in range(shards)
    ]
    compiling = [[*PEERS, "--compile-liger", str(i), str(compilers)] for i in range(compilers)]
    no_torch = missing("torch", "transformers")
    shared = [
        Step("matrix and device tests", tests, PASSED_TESTS, {"GTEST_TOTAL_SHARDS": str(shards)}),
        *sanitizer_steps(),
        Step("commands", [["bash", str(HERE / "tests/commands_test.sh"), MOE]], "All passed"),
        Step("compiling Liger", compiling, "Compiled", lacks=no_torch or missing("liger_kernel")),
    ]
    pytest = [sys.executable, "-m", "pytest", "-pno:cacheprovider", str(HERE / "tests/test_gpu.py")]
    bench = [MOE, "bench", f"--config={HERE / 'a.json'}", "--backend=cuda", "--weights=bf16"]
    forward = [*bench, "--tokens=1,2,4,8,16,32,64,8192,32768"]
    backward = [*bench, "--tokens=8192,32768", "--backward"]
    # These need all the GPU's memory, or all its time.
    return [
        (150, shared),
        (10, [Step("running out of memory", [[TESTS, "--gtest_filter=Memory.*"]], PASSED_TESTS)]),
        (75, [Step("Python tests", [pytest], r"\d+ passed", lacks=no_torch)]),
        (30, [Step("ceilings and forward", [forward], "32768", shows_output=True)]),
        (25, [Step("forward and backward", [backward], "32768", shows_output=True)]),
        (165, [Step("peers and targets", [PEERS], "Targets", lacks=no_torch, shows_output=True)]),
    ]


class Runner:
    def __init__(self, logs: Path, temporary: str) -> None:
        self.logs = logs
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
        log = self.logs / f"{re.sub(r'\W+', '-', step.name)}-{index}.log"
        with log.open("w") as output:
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
        text = log.read_text(errors="replace")
        if problem is None and not re.search(step.proof, text):
            problem = "it did nothing"
        return problem and f"{problem}; see {log}", text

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
        if problems:
            return self.report(step, "failed", ", ".join(problems))
        return self.report(step, "passed", f"{time.monotonic() - start:.0f} s")

    def report(self, step: Step, outcome: str, detail: str) -> None:
        self.outcomes[outcome] += 1
        print(f"== {step.name}: {outcome} ({detail})", flush=True)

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
    parser.add_argument("--logs", type=Path, default=Path("logs"), help="a folder for the logs")
    logs = parser.parse_args().logs
    logs.mkdir(parents=True, exist_ok=True)
    sys.path.insert(0, str(HERE / "site"))
    starts = [
        Step("the command starts", [[MOE, "list"]], r"\n *cuda "),
        Step("the test program starts", [[TESTS, "--gtest_list_tests"]], r"Tour\."),
    ]
    planned, first_seconds = stages(), 10
    assert 2 * first_seconds + sum(seconds for seconds, _ in planned) < MOST_SECONDS
    with tempfile.TemporaryDirectory() as temporary:
        runner = Runner(logs, temporary)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, runner.interrupt)
        runner.run_stage(first_seconds, starts)
        has_gpu = runner.finds_gpu(first_seconds)
        for seconds, steps in planned:
            for step in steps:
                step.lacks = step.lacks if has_gpu else "GPU"
            runner.run_stage(seconds, steps)
    print(", ".join(f"{runner.outcomes[word]} {word}" for word in ("passed", "failed", "skipped")))
    return 1 if runner.outcomes["failed"] else 0 if has_gpu else NO_GPU


if __name__ == "__main__":
    sys.exit(main())
