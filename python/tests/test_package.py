"""The installed package, in processes of its own."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import moekit


def test_needs_only_numpy_and_its_own_libraries(python, config):
    loaded = python(f"""
        import sys
        sys.modules["torch"] = sys.modules["transformers"] = None
        import moekit, numpy
        assert moekit.MoELayer({config})(numpy.ones(24)).any()
        print(open("/proc/self/maps").read())
    """)
    carried = re.findall(r"(\S+)/lib(?:absl_|hwy|jsoncpp)", loaded)
    assert set(carried) == {str(Path(moekit.__file__).resolve().parent / "lib")}


def test_the_runtime_of_gcc_12_is_enough(plugin):
    for file in [*Path(moekit.__file__).parent.rglob("*.so*"), Path(plugin)]:
        assert not re.search(rb"GLIBCXX_3\.4\.3[1-9]|CXXABI_1\.3\.1[4-9]", file.read_bytes()), file


def test_the_wheels_tag_is_true():
    wheel = os.environ.get("MOE_TEST_WHEEL") or pytest.skip("MOE_TEST_WHEEL is not set")
    if "manylinux" not in wheel:
        pytest.skip("this system is older than the tag")
    verdict = subprocess.check_output(
        [sys.executable, "-m", "auditwheel", "show", wheel], text=True
    )
    tag = re.search(r'following\s+platform\s+tag:\s+"(.*?)"', verdict)[1]
    assert wheel.endswith(f"-{tag}.whl"), verdict


def test_carries_the_licences_of_its_libraries():
    texts = [file for file in importlib.metadata.files("moekit") if "licenses" in file.parts]
    packages = {file.parts[2] for file in texts}
    assert packages >= {"cli11", "eigen", "jsoncpp", "libabseil", "libhwy", "nanobind"}
    assert all("copyright" in file.read_text().lower() for file in texts)


def test_the_command_imports_no_numpy(python):
    python("""
        import sys, moekit.__main__
        assert "numpy" not in sys.modules and "MoELayer" in dir(moekit)
    """)


def test_the_command():
    command = Path(sys.executable).parent / "moe"
    assert "softmax_top_k" in subprocess.check_output([command, "list"], text=True)
    failed = subprocess.run([command, "run", "--config", b"\xff.json"], capture_output=True)
    assert failed.returncode == 1
    assert failed.stderr.count(b"\n") == 1


@pytest.mark.parametrize(
    "order", ["moekit, transformers.integrations.moe", "transformers.integrations.moe, moekit"]
)
def test_either_import_order(python, config, order):
    python(f"""
        import {order}, torch
        assert "moekit" in transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
        assert moekit.MoELayer({config})(torch.ones(24)).any()
    """)


def test_uses_pytorchs_threads_and_survives_fork(python):
    python("""
        import os, signal, threading, numpy, torch, moekit.torch

        config = {"d_model": 64, "router": {"top_k": 2}, "experts": {"count": 8, "hidden": 256}}
        moe = moekit.torch.MoE(config).eval().requires_grad_(False)
        x = torch.randn(512, 64)
        threads = lambda: set(os.listdir("/proc/self/task"))
        torch.set_num_threads(1)
        y = moe(x)
        torch.set_num_threads(5)
        before = threads()
        assert numpy.array_equal(moe(x), y)
        team = threads()
        assert team - before
        torch.ones(1 << 20).sin()
        assert threads() <= team

        layer = moe.to_layer()
        z = layer(x)  # Packed weights are summed in another order.
        def train():
            while True:
                layer(x, training=True)
        threading.Thread(target=train, daemon=True).start()
        for _ in range(5):
            if os.fork() == 0:
                signal.alarm(120)
                os._exit(not (numpy.array_equal(layer(x), z) and numpy.array_equal(moe(x), y)))
            assert os.wait()[1] == 0
        os._exit(0)
    """)


def test_a_plugin(python, config, plugin):
    python(f"""
        import moekit, numpy
        assert "flawed" not in moekit.routers()
        moekit.load_plugin({plugin!r})
        layer = moekit.MoELayer({config | {"router": {"type": "flawed", "top_k": 2}}})
        assert layer(numpy.ones(24)).any()
    """)


def test_wrap_finds_the_wheels_plugin_for_llama_cpp():
    command = [sys.executable, "-m", "moekit", "wrap", "sh", "-c", "echo $LD_PRELOAD"]
    preloaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    plugin = Path(moekit.__file__).resolve().with_name("libggml-moekit.so")
    assert preloaded.strip().split(":")[0] == str(plugin)
