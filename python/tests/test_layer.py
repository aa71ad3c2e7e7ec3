"""moekit.MoELayer."""

import copy
import json
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import moekit
from moekit import MoELayer


@pytest.fixture
def layer(config):
    return MoELayer(config)


@pytest.fixture
def x():
    return np.random.default_rng(0).standard_normal((10, 24), np.float32)


def test_output_and_routing_match_the_formula(layer, x):
    scores = np.exp(x @ layer.get_parameter("router.weight").T)
    ids = np.argsort(-scores)[:, :2]
    weights = np.take_along_axis(scores, ids, 1)
    weights /= weights.sum(1, keepdims=True)
    gate, up = np.split(
        np.einsum("tkoh,th->tko", layer.get_parameter("experts.gate_up")[ids], x), 2, -1
    )
    hidden = gate / (1 + np.exp(-gate)) * up
    expected = np.einsum(
        "tk,tkhi,tki->th", weights, layer.get_parameter("experts.down")[ids], hidden
    )
    assert_allclose(layer(x), expected, atol=1e-5)
    assert_array_equal(layer.route(x).ids, ids)
    assert_allclose(layer.route(x).weights, weights, atol=1e-6)
    assert layer.route(x.reshape(2, 5, 24), top_k=3).ids.shape == (2, 5, 3)


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)


VIEWS = {
    "column-major": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1],
    "every other row": lambda x: x[::2],
    "part of each row": lambda x: np.tile(x, 2)[:, :24],
    "broadcast": lambda x: np.broadcast_to(x[0], (3, 24)),
    "batch": lambda x: x.reshape(2, 5, 24),
    "swapped batch": lambda x: x.reshape(2, 5, 24).swapaxes(0, 1),
    "one token": lambda x: x[0],
    "no tokens": lambda x: x[:0],
    "unaligned": unaligned,
    "record field": lambda x: np.rec.fromarrays([x, x.astype(np.int8)]).f0,
    "big-endian": lambda x: x.astype(">f4"),
    "f64": lambda x: x.astype(np.float64),
    "f16": lambda x: x.astype(np.float16),
    "list": np.ndarray.tolist,
    "torch": lambda x: torch.from_numpy(x.T.copy()).T,
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_layout_gives_the_result_of_a_plain_copy(layer, x, view):
    given = VIEWS[view](x)
    plain = np.asarray(given).astype(np.float32, order="C")
    assert_array_equal(layer(given), layer(plain.reshape(-1, 24)).reshape(plain.shape))


def test_bf16_passes_in_and_out(layer, x):
    narrow = torch.from_numpy(x).bfloat16()
    out = torch.empty_like(narrow)
    assert layer(narrow, out=out) is out
    assert_allclose(out.float(), layer(narrow.float()), atol=0.02)


def test_arrays_are_not_copied(layer, x):
    x = np.tile(x, (1000, 1))
    expected = layer(x)
    tracemalloc.start()
    layer(x, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10
    assert_array_equal(x, expected)


def test_padding_is_not_read(layer, x):
    expected = layer(x)
    x[5:], expected[5:] = np.nan, 0
    assert_array_equal(layer(x, mask=np.arange(10) < 5), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f, x: f(x[:, :5]), ValueError, r"\[10, 5\], but must be \[10, 24\]"),
        (lambda f, x: f(x.astype(complex)), TypeError, "complex128"),
        (lambda f, x: f("text"), TypeError, "real numbers"),
        (lambda f, x: f(1.0), ValueError, "scalar"),
        (lambda f, x: f(torch.ones(24, requires_grad=True)), TypeError, "requires a gradient"),
        (lambda f, x: f(x, out=x.astype(float)), TypeError, "out must be float32 or bfloat16"),
        (lambda f, x: f(x, out=np.asfortranarray(x)), ValueError, "contiguous"),
        (lambda f, x: f(x, out=np.broadcast_to(x, x.shape)), TypeError, "writable"),
        (lambda f, x: f(x[1:], out=x[:-1]), ValueError, "overlaps"),
        (lambda f, x: f(x, mask=[]), ValueError, r"mask is \[0\], but must be \[10\]"),
        (lambda f, x: f(x, mask=[-np.inf] * 10), ValueError, "0 for padding"),
        (lambda f, x: f(x, mask=[0] * 9 + [-10000]), ValueError, "0 for padding"),
        (lambda f, x: f(x, mask=np.zeros(10)), ValueError, "additive"),
        (lambda f, x: f(x, token_ids=[2**32] * 10), ValueError, "32 bits"),
        (lambda f, x: f(x, top_k=9), ValueError, "top_k is 9"),
        (lambda f, x: f(x, top_k=0), ValueError, "top_k is 0"),
        (lambda f, x: f.backward(x), RuntimeError, "Forward"),
        (lambda f, x: f.step(learning_rat=1), ValueError, 'did you mean "learning_rate"'),
        (lambda f, x: f.step(z_loss=1), ValueError, "configure_training"),
        (lambda f, x: f.get_parameter("router.wieght"), ValueError, "router.weight"),
        (lambda f, x: f.set_parameter("router.weight", x[:8].T), ValueError, r"got \[24, 8\]"),
        (lambda f, x: f.save("no/such/folder/file"), OSError, "no/such/folder"),
        (lambda f, x: MoELayer("missing.json"), FileNotFoundError, "missing.json"),
        (lambda f, x: MoELayer.from_pretrained("./missing"), FileNotFoundError, "missing"),
        (lambda f, x: MoELayer.load(__file__), ValueError, "test_layer.py"),
        (lambda f, x: MoELayer(f.config | {"d_model": -1}), ValueError, "d_model"),
        (lambda f, x: moekit.load_plugin(__file__), ValueError, "test_layer.py"),
    ],
)
def test_mistakes_are_exceptions(layer, x, call, error, message):
    before = layer(x)
    with pytest.raises(error, match=message):
        call(layer, x)
    assert_array_equal(layer(x), before)


def test_config_from_a_file_or_with_numpy_numbers(config, layer, x, tmp_path):
    path = tmp_path / "é layer.json"
    path.write_text("// A comment.\r\n" + json.dumps(config), encoding="utf-8-sig")
    assert_array_equal(MoELayer(path)(x), layer(x))
    assert MoELayer(config | {"d_model": np.int64(24)}).config == layer.config
    assert layer.total_parameters == 8 * 24 + 8 * 3 * 13 * 24
    assert layer.active_parameters == 8 * 24 + 2 * 3 * 13 * 24


def train(layer, x, steps):
    for _ in range(steps):
        error = layer(x, training=True) - x
        layer.backward(error)
        layer.step()
    return np.square(error).mean()


def test_saving_and_loading_both_know_the_home_folder(layer, x, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    layer.save("~/layer")
    layer.save_checkpoint("~/checkpoint")
    assert_array_equal(MoELayer.load("~/layer")(x), MoELayer.load_checkpoint("~/checkpoint")(x))


def test_naming_the_frozen_again_keeps_the_gradients(layer, x):
    layer.configure_training(frozen="router")
    layer.backward(layer(x, training=True))
    layer.configure_training(frozen="router", learning_rate=0.1)
    assert layer.gradient("experts.down").any()


def test_training_learns_and_counts_only_its_own_passes(layer, x):
    layer.configure_training(learning_rate=0.02, balance_loss=0.01)
    assert train(layer, x, 50) < np.square(x).mean() / 20
    assert layer.auxiliary_loss > 0
    layer(x)
    layer(x, training=True)
    assert_array_equal(
        layer.window_load.counts, np.bincount(layer.last_routing.ids.ravel(), minlength=8)
    )
    assert layer.lifetime_load.tokens == 510
    layer.reset_statistics(window=False)
    assert (layer.window_load.tokens, layer.lifetime_load.tokens) == (10, 0)


def test_quantized_experts_must_be_frozen(config, x):
    config["experts"]["weights"] = "int8"
    layer = MoELayer(config)
    with pytest.raises(ValueError, match="freeze"):
        layer(x, training=True)
    layer.configure_training(frozen="experts")
    layer.backward(layer(x, training=True))
    assert layer.gradient("router.weight").any()


def test_saving_and_resuming_keep_every_bit(layer, x, tmp_path):
    layer.configure_training(learning_rate=0.02)
    train(layer, x, 3)
    layer.save(tmp_path / "layer")
    layer.save_checkpoint(tmp_path / "checkpoint")
    assert_array_equal(MoELayer.load(tmp_path / "layer")(x), layer(x))
    resumed = MoELayer.load_checkpoint(tmp_path / "checkpoint")
    assert train(resumed, x, 3) == train(layer, x, 3)


def test_a_layer_is_not_saved_over_a_checkpoint(layer, tmp_path):
    path = tmp_path / "checkpoint"
    layer.save_checkpoint(path)
    before = path.read_bytes()
    with pytest.raises((OSError, ValueError), match="would be lost"):
        MoELayer.load(path).save(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "weights", ["f32", "bf16", "f16", "int8", "int4", "fp8", "int4_grouped", "mxfp4"]
)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_the_same_bits(config, x, weights, duplicate):
    config["experts"] |= {"weights": weights, "scale_group": 8}
    layer = MoELayer(config | {"backend": {"threads": 1}})
    twin = duplicate(layer)
    assert twin.config == layer.config
    assert_array_equal(twin(x), layer(x))
    twin.set_parameter("experts.down", np.zeros(twin.shapes["experts.down"]))
    assert layer(x).any()


def test_a_copy_trains_on_as_the_original_does(config, x):
    layer = MoELayer(config | {"backend": {"type": "eigen"}})
    layer.configure_training(learning_rate=0.02, frozen="router")
    train(layer, x, 3)
    twin = copy.deepcopy(layer)
    assert twin.config == layer.config
    assert train(twin, x, 3) == train(layer, x, 3)


def test_threads_share_a_layer_that_is_being_written(layer, x):
    down = layer.get_parameter("experts.down")
    y = layer(x)

    def work(index):
        layer.set_parameter("experts.down", down * (-1) ** index)
        result = layer(x)
        return np.array_equal(result, y) or np.array_equal(result, -y)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(200)))


def test_other_threads_run_during_a_call(config):
    layer = MoELayer(config | {"experts": {"count": 8, "hidden": 2048}})
    x = np.ones((20_000, 24), np.float32)
    out, go = np.full_like(x, np.nan), threading.Event()
    caller = threading.Thread(target=lambda: (go.set(), layer(x, out=out), state.append("done")))
    state = []
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now only a released lock lets this thread continue.
    try:
        caller.start()
        go.wait()
        state.append("running")
        caller.join()
    finally:
        sys.setswitchinterval(interval)
    assert state == ["running", "done"]
