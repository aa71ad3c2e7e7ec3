"""load_model: packing while loading, saving, reopening and paging."""

import copy
import gc
import json
import os
import pickle
import shutil
import weakref

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_transformers import FAMILIES, TOKENS, experts_of, tiny
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM

import moekit
from moekit import _core
from moekit.torch._packed import PackedTensor


def logits(model):
    with torch.no_grad():
        return model(TOKENS, use_cache=False).logits


def formats(model):
    return {k: v.format for k, v in model.named_parameters() if isinstance(v, PackedTensor)}


def moe(*arguments):
    return _core.main([os.fsencode(word) for word in arguments])


@pytest.fixture
def folder(tmp_path):
    tiny("qwen3_moe").bfloat16().save_pretrained(tmp_path / "original")
    return tmp_path / "original"


@pytest.mark.filterwarnings("error:.*transformers reads the experts")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_saves_and_reopens(family, tmp_path):
    stock = tiny(family)
    stock.save_pretrained(tmp_path / "original", max_shard_size="100KB")
    model, info = moekit.load_model(tmp_path / "original", output_loading_info=True)
    assert not any(info.values())
    assert type(model) is type(stock)
    assert model.num_parameters() == stock.num_parameters()
    assert_close(logits(model), logits(stock), atol=1e-3, rtol=1e-4)

    model = moekit.load_model(tmp_path / "original", "int4", "int8")
    expected = logits(moekit.accelerate(stock, "int4", "int8"))
    assert torch.equal(logits(model), expected)
    model.save_pretrained(tmp_path / "saved")
    assert moe("quantize", tmp_path / "original", "--weights=int4", f"--output={tmp_path}/q/") == 0
    shutil.rmtree(tmp_path / "original")
    reopened, info = moekit.load_model(tmp_path / "saved", output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(logits(reopened), expected)
    assert torch.equal(logits(moekit.load_model(tmp_path / "q", dense="int8")), expected)
    for path in "saved", "q":
        layer = moekit.MoELayer.from_pretrained(tmp_path / path)
        assert layer.config["experts"]["weights"] == "int4"


def test_the_config_works_in_from_pretrained(folder, tmp_path):
    config = moekit.MoekitConfig(weights="int8")
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    assert torch.equal(logits(model), logits(moekit.load_model(folder, "int8")))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(
        logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(model)
    )
    for path in folder, tmp_path / "saved":
        base = AutoModel.from_pretrained(path, quantization_config=config)
        assert torch.equal(base(TOKENS)[0], model.model(TOKENS)[0])


def test_the_quantizer_is_known_whichever_is_imported_first(folder, tmp_path, python):
    moekit.load_model(folder, "int8").save_pretrained(tmp_path / "saved")
    code = "print(transformers.AutoModel.from_pretrained('saved').layers[0].mlp.experts.down_proj)"
    assert "PackedTensor" in python(f"import moekit, transformers; {code}")


def test_weights_may_differ_by_matrix_and_layer(folder, tmp_path):
    weights = {"*": "int4", "down": "int8", 1: None, "1.gate_up": "fp8"}
    expected = ["int4", "int8", "fp8", "bf16"]
    model = moekit.load_model(folder, weights)
    assert list(formats(model).values()) == expected
    accelerated = moekit.accelerate(AutoModelForCausalLM.from_pretrained(folder), weights)
    assert torch.equal(logits(accelerated), logits(model))
    model.save_pretrained(tmp_path / "saved")
    assert list(formats(moekit.load_model(tmp_path / "saved")).values()) == expected
    for wrong, message in [({7: "int8"}, "key '7'"), ({"dwon": "int8"}, "dwon"), ("int3", "int3")]:
        with pytest.raises(ValueError, match=message):
            moekit.load_model(folder, wrong)


@pytest.mark.parametrize("weights", [None, "int4"])
def test_paging_gives_the_same_bits_within_its_memory(folder, tmp_path, monkeypatch, weights):
    monkeypatch.setattr("moekit.torch._loader.HF_HOME", tmp_path / "spill")
    whole, paged = (
        moekit.load_model(folder, weights),
        moekit.load_model(folder, weights, memory="40kB"),
    )
    assert not any((tmp_path / "spill").glob("*"))
    assert moekit.paging_stats(paged).bytes_read == 0
    assert torch.equal(logits(paged), logits(whole))
    assert 0 < moekit.paging_stats(paged).bytes_resident <= 40_000
    assert not experts_of(paged).resident().all()
    for model in whole, paged:
        model(TOKENS, labels=TOKENS).loss.backward()
    assert torch.equal(paged.model.embed_tokens.weight.grad, whole.model.embed_tokens.weight.grad)
    paged.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(moekit.load_model(tmp_path / "saved", memory=40_000)), logits(whole))


def test_experts_that_do_not_fit_are_paged(folder, monkeypatch):
    expected = logits(moekit.load_model(folder))
    monkeypatch.setattr(_core, "free_memory", lambda: 80_000)
    with pytest.warns(UserWarning, match="only the busiest"):
        model = moekit.load_model(folder)
    assert torch.equal(logits(model), expected)
    assert moekit.paging_stats(model).bytes_resident <= 40_000


def test_a_file_that_shrinks_is_an_error(folder):
    model = moekit.load_model(folder, memory="1MiB")
    os.truncate(folder / "model.safetensors", 100)
    with pytest.raises(ValueError, match=r"model\.safetensors: ends before"):
        logits(model)


@pytest.mark.parametrize(
    ("memory", "message"), [("8 gigs", "not a size"), (-1, "not a size"), ("1kB", "at least")]
)
def test_a_wrong_memory_is_refused(folder, memory, message):
    with pytest.raises(ValueError, match=message):
        moekit.load_model(folder, memory=memory)


def test_sizes_are_read_as_people_write_them():
    sizes = {"8GiB": 8 << 30, " 1.5 gb ": 1_500_000_000, "8G": 8 << 30, "4096": 4096, "7 B": 7}
    assert {text: _core.parse_bytes(text) for text in sizes} == sizes


def test_saving_replaces_only_a_packed_model_and_only_when_it_is_whole(
    folder, tmp_path, monkeypatch
):
    model, saved = moekit.load_model(folder, "int8"), tmp_path / "saved"
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(OSError, match=r"holds another model in model\.safetensors"):
        model.save_pretrained(folder)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before

    model.save_pretrained(saved)
    (saved / "notes.txt").write_text("mine")
    names = sorted(os.listdir(saved))
    broken = moekit.load_model(folder, memory="1MiB")
    os.truncate(folder / "model.safetensors", 100)
    with pytest.raises(OSError, match="ends before"):
        broken.save_pretrained(saved)
    assert sorted(os.listdir(saved)) == names
    reopened = moekit.load_model(saved)
    reopened.save_pretrained(saved)  # Over the file that it is paged from.
    assert len(os.listdir(saved)) == len(names)
    assert torch.equal(logits(reopened), logits(model))
    assert torch.equal(logits(moekit.load_model(saved)), logits(model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moekit.format_version": "99"}, "open it with a newer moekit"),
        ({"model.layers.0.mlp.experts.down": '{"weights": "int4", "inputs": 9999}'}, "shape"),
        ({"model.layers.0.mlp.experts.down": '{"weights": "int5", "inputs": 24}'}, "int5"),
    ],
)
def test_a_damaged_packed_file_is_refused(folder, tmp_path, change, message):
    moekit.load_model(folder, "int4").save_pretrained(tmp_path / "saved")
    path = tmp_path / "saved/packed.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({k: v.clone() for k, v in load_file(path).items()}, path, metadata | change)
    with pytest.raises(ValueError, match=rf"packed\.safetensors.*{message}"):
        moekit.load_model(tmp_path / "saved")


def test_the_hub_is_asked_for_the_packed_file(folder, tmp_path, monkeypatch):
    model, snapshot = moekit.load_model(folder, "int8"), tmp_path / "models--a--b/snapshots/c0"
    model.save_pretrained(snapshot)
    shutil.move(snapshot / "packed.safetensors", tmp_path)

    def download(name, file, revision, cache_dir):
        assert (name, revision, cache_dir) == ("a/b", "c0", tmp_path)
        shutil.copy(tmp_path / file, snapshot)

    monkeypatch.setattr("moekit.torch._source.hf_hub_download", download)
    assert torch.equal(logits(moekit.load_model(snapshot)), logits(model))


def test_files_that_the_core_cannot_read_are_packed_as_they_arrive(folder, tmp_path):
    expected = logits(moekit.load_model(folder, "int4"))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    os.remove(folder / "model.safetensors")
    with pytest.warns(UserWarning, match="transformers reads the experts"):
        model = moekit.load_model(folder, "int4")
    assert torch.equal(logits(model), expected)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(moekit.load_model(tmp_path / "saved")), expected)


def test_a_model_is_copied_pickled_and_freed_at_once(folder, tmp_path):
    model = moekit.load_model(folder, "int4", "int8")
    expected = logits(model)
    for i, other in enumerate([copy.deepcopy(model), pickle.loads(pickle.dumps(model))]):
        other.load_state_dict(model.state_dict())
        other.save_pretrained(tmp_path / str(i))
        assert torch.equal(logits(moekit.load_model(tmp_path / str(i))), expected)
    engine = weakref.ref(experts_of(model).down_proj.engine)
    gc.collect()
    gc.disable()
    try:
        del model
        assert engine() is None
    finally:
        gc.enable()


def test_another_router_is_saved_with_its_own_parameters(folder, tmp_path):
    model = moekit.load_model(folder, "int8", router={"type": "cosine", "top_k": 3})
    own = [p for name, p in model.named_parameters() if "moekit_gate" in name]
    assert own
    for parameter in own:
        parameter.data.normal_()
    model.save_pretrained(tmp_path / "saved")
    reopened, info = moekit.load_model(tmp_path / "saved", output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(logits(reopened), logits(model))


def test_the_config_may_be_changed_while_loading(folder):
    changes = {"num_hidden_layers": 1, "num_experts_per_tok": 3, "dtype": torch.float32}
    stock = AutoModelForCausalLM.from_pretrained(folder, **changes)
    assert_close(
        logits(moekit.load_model(folder, "f32", **changes)), logits(stock), atol=1e-4, rtol=0
    )


def as_fp8(values):
    scales = values.abs().amax(-1, keepdim=True) / 448
    codes = (values / scales).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


def as_modelopt(values):
    """Its scheme is in a file that transformers neither downloads nor reads."""
    scale = values.abs().max() / 448
    codes = (values / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def as_gptq(values):
    codes, scales = torch.randint(16, values.shape), torch.rand(len(values), 1).half() / 16
    zeros = torch.randint(1, 16, scales.shape)

    def packed(nibbles):
        return (nibbles.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()

    stored = {"qweight": packed(codes).T, "qzeros": packed(zeros.T - 1), "scales": scales.T}
    return stored, (codes - zeros) * scales.float()


def as_mlx(values):
    codes, scales = torch.randint(16, values.shape), torch.rand(len(values), 1).half() / 16
    words = (codes.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()
    stored = {"weight": words.view(torch.uint32), "scales": scales, "biases": -8 * scales}
    return stored, (codes - 8) * scales.float()


FP8_ROWS = {"g": {"weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


@pytest.mark.parametrize(
    ("scheme", "config", "also"),
    [
        (as_fp8, COMPRESSED | {"config_groups": FP8_ROWS}, ()),
        (as_modelopt, None, ()),
        (as_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32}, ()),
        (as_mlx, {"bits": 4, "group_size": 32}, ("embed_tokens", "gate")),
    ],
)
def test_quantised_checkpoints_keep_their_stored_values(tmp_path, scheme, config, also):
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    for name in "stored", "values":
        tiny("qwen2_moe", tie_word_embeddings=True, **sizes).save_pretrained(tmp_path / name)
    values, stored = load_file(tmp_path / "stored/model.safetensors"), {}
    for key, tensor in values.items():
        module = key.removesuffix(".weight")
        if module.endswith("_proj") or module.rpartition(".")[2] in also:
            parts, values[key] = scheme(tensor)
            stored |= {f"{module}.{leaf}": part.contiguous() for leaf, part in parts.items()}
        else:
            stored[key] = tensor
    for name, tensors in ("stored", stored), ("values", values):
        tensors = {key: tensor.clone() for key, tensor in tensors.items()}
        save_file(tensors, tmp_path / name / "model.safetensors", {"format": "pt"})
    path = tmp_path / "stored/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))

    model, info = moekit.load_model(tmp_path / "stored", output_loading_info=True)
    assert not any(info.values())
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "values")
    assert_close({k: v.clone() for k, v in model.state_dict().items()}, stock.state_dict())
    assert formats(model).keys() == {
        k for k in stock.state_dict() if k.endswith(("proj", "proj.weight"))
    }
    assert "f32" not in formats(model).values()
    assert (logits(model) - logits(stock)).norm() < 0.1 * logits(stock).norm()
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(moekit.load_model(tmp_path / "saved")), logits(model))
    assert moe("quantize", tmp_path / "stored", "--weights=int8", f"--output={tmp_path}/q/") == 0
    rounded = moekit.load_model(tmp_path / "stored", "int8")
    assert torch.equal(logits(moekit.load_model(tmp_path / "q")), logits(rounded))
    x = torch.randn(1, 5, 32)
    layers = (moekit.MoELayer.from_pretrained(tmp_path / name) for name in ("stored", "saved"))
    assert torch.equal(*(torch.from_numpy(layer(x)) for layer in layers))
