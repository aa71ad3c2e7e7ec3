"""The plugin and `moe wrap`, against the same llama.cpp without them. .ci/llama-cpp runs this."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import models
import numpy as np
import pytest

BUILT = Path("bazel-bin").resolve()
MOE = BUILT / "tools/moe"
PLUGIN = BUILT / "integrations/llama_cpp/libggml-moekit.so"
LIBRARIES = Path(sys.prefix, "lib")
PROMPTS = ("Experts", "One layer")


def run(*command: str | Path, **variables: str | Path) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean()))


def counts(log: str) -> list[int]:
    """Whole expert blocks, other networks, single products, and operations handed back."""
    lines = re.findall(r"moekit: ran .*", log)
    return np.sum([list(map(int, re.findall(r"\d+", line))) for line in lines], axis=0).tolist()


def complete(server: subprocess.Popen, address: str, prompt: str) -> np.ndarray:
    """The log-probability of every token, after the prompt and after one generated token."""
    request = {"prompt": prompt, "n_predict": 2, "grammar": 'root ::= "ab"', "n_probs": 300}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        try:
            with direct.open(f"{address}/completion", json.dumps(request).encode()) as response:
                answer = json.load(response)
            break
        except OSError:  # It is still loading.
            assert server.poll() is None
            time.sleep(0.1)
    else:
        pytest.fail("the server did not answer")
    assert answer["content"] == "ab"
    steps = [step["top_logprobs"] for step in answer["completion_probabilities"]]
    return np.array([[t["logprob"] for t in sorted(s, key=lambda t: t["id"])] for s in steps])


def serve(wrapped: bool, model: Path, *flags: str | Path) -> tuple[np.ndarray, str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["llama-server", "-m", model, "--port", str(port), "-np", "2", "-t", "2", *flags]
    log = model.with_suffix(".log")
    with log.open("w") as output:
        server = subprocess.Popen(
            [MOE, "wrap", *command] if wrapped else command,
            env=os.environ | {"MOEKIT_COUNTS": "1"},
            stdout=output,
            stderr=output,
        )
    try:
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(partial(complete, server, f"http://127.0.0.1:{port}"), PROMPTS))
    finally:
        server.send_signal(signal.SIGINT)
        status = server.wait(60)
        print(log.read_text(errors="replace"))
    assert status == 0
    return np.array(answers), log.read_text(errors="replace")


@pytest.mark.parametrize(
    ("architecture", "kind", "taken"),
    [("qwen3moe", "Q4_K_M", "q4_k, .*q6_k"), ("gpt-oss", "MXFP4_MOE", "mxfp4_gguf, q8_0")],
)
def test_server_gives_the_same_completion(
    tmp_path: Path, architecture: str, kind: str, taken: str
) -> None:
    model = tmp_path / "model.gguf"
    models.write_model(model, architecture, kind)
    expected, plain_log = serve(False, model)
    actual, log = serve(True, model, "--no-warmup")  # That run has a graph of its own.
    assert error(actual, expected) < 0.05
    assert "moekit:" not in plain_log
    assert len(re.findall(f"moekit: multiplying 15 tensors .* of {taken}", log)) == 1
    whole, networks, products, handed_back = counts(log)
    assert whole >= 2 * models.LAYERS
    assert products > 4 * whole
    assert networks == handed_back == 0


def test_adapters_and_other_types_still_work(tmp_path: Path) -> None:
    model, adapter = tmp_path / "model.gguf", tmp_path / "adapter.gguf"
    models.write_model(model, "qwen3moe", "IQ3_M")
    models.write_adapter(adapter)
    expected, _ = serve(False, model, "--lora", adapter)
    actual, log = serve(True, model, "--lora", adapter, "--no-mmap")
    assert error(actual, expected) < 0.05
    assert counts(log)[2] > 0


def test_adapters_on_packed_weights(tmp_path: Path) -> None:
    model, adapter = tmp_path / "model.gguf", tmp_path / "adapter.gguf"
    models.write_model(model, "qwen3moe", "Q8_0")
    models.write_adapter(adapter)
    expected, _ = serve(False, model, "--lora", adapter)
    assert error(serve(False, model)[0], expected) > 0.2
    actual, log = serve(True, model, "--lora", adapter)
    assert error(actual, expected) < 0.05
    assert counts(log)[3] > 0
    assert "back, which is slow" not in log


@pytest.mark.parametrize(
    "variables", [["LD_PRELOAD"], ["GGML_BACKEND_PATH"], ["LD_PRELOAD", "GGML_BACKEND_PATH"]]
)
def test_other_graphs(tmp_path: Path, variables: list[str]) -> None:
    script = (sys.executable, "-B", Path(__file__).with_name("graphs.py"), LIBRARIES)
    assert run(*script, tmp_path / "plain.npz").stderr == ""
    result = run(
        *script, tmp_path / "ours.npz", MOEKIT_COUNTS="1", **dict.fromkeys(variables, PLUGIN)
    )
    assert result.returncode == 0, result.stderr
    assert counts(result.stderr) == [0, 2, 5, 1]
    actual = np.load(tmp_path / "ours.npz")
    for name, expected in np.load(tmp_path / "plain.npz").items():
        assert error(actual[name], expected) <= (0 if name == "read_back" else 0.01), name


def test_an_unknown_ggml_is_left_alone() -> None:
    library = BUILT / "tests/llama_cpp/libfuture_ggml.so"
    code = f"import ctypes; print(ctypes.CDLL('{library}').count_as_llama_does())"
    result = run(sys.executable, "-c", code, LD_PRELOAD=PLUGIN)
    assert result.stdout == "10\n"
    assert re.fullmatch(r"moekit: taking nothing: ggml 9\.0\.0 is not one of .*\n", result.stderr)


def test_the_plugin_needs_only_the_c_library() -> None:
    needed = re.findall(r"^\s*(\S+) =>", run("ldd", PLUGIN).stdout, re.MULTILINE)
    assert {name.split(".")[0] for name in needed} <= {"libc", "libm", "libdl", "libpthread"}
    assert needed


def test_wrap_passes_everything_on_and_says_what_cannot_work() -> None:
    result = run(MOE, "wrap", "sh", "-c", 'echo "$1 $LD_PRELOAD"; exit 3', "sh", "--help")
    assert (result.returncode, result.stdout) == (3, f"--help {PLUGIN}\n")
    assert "is not linked to llama.cpp's shared libraries" in result.stderr
    assert 'there is no program "absent"' in run(MOE, "wrap", "absent").stderr
    assert run(MOE, "wrap").returncode == 2
    if "statically" in run("ldd", "/sbin/ldconfig").stdout:
        assert "is linked statically" in run(MOE, "wrap", "/sbin/ldconfig", "-V").stderr
