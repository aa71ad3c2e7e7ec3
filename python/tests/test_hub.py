"""Models by their name on the Hugging Face Hub, for which a folder stands in."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

from moekit import MoELayer

CASES = Path(__file__).parents[2] / "tests/pretrained/cases"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def remote(tmp_path):
    """Three layers, each in a shard of its own."""
    folder = tmp_path / "remote"
    folder.mkdir()
    config = json.loads((CASES / "mixtral/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    tensors, weight_map = load_file(CASES / "mixtral/model.safetensors"), {}
    for layer in 1, 2, 3:
        shard = {k.replace("layers.1", f"layers.{layer}"): v * layer for k, v in tensors.items()}
        save_file(shard, folder / f"model-[{layer}].safetensors")
        weight_map |= dict.fromkeys(shard, f"model-[{layer}].safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


@pytest.fixture
def fetched(remote, tmp_path, monkeypatch):
    """Lists what has been downloaded."""
    cache = tmp_path / "commit"
    cache.mkdir()

    def snapshot_download(name, revision, allow_patterns):
        names = [file.name for file in remote.iterdir()]
        for file in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(remote / file, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return lambda: sorted(file.name for file in cache.iterdir())


@pytest.mark.parametrize(("asked", "layer"), [(None, 1), (2, 2)])
def test_only_the_layers_shards_are_downloaded(remote, fetched, asked, layer):
    x = np.ones((3, 24), np.float32)
    y = MoELayer.from_pretrained("org/name", asked)(x)
    assert fetched() == ["config.json", f"model-[{layer}].safetensors", INDEX]
    assert_array_equal(y, MoELayer.from_pretrained(remote, layer)(x))


def test_a_wrong_family_or_layer_downloads_no_weights(remote, fetched):
    config = (remote / "config.json").read_text()
    (remote / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ValueError, match="unknown model_type"):
        MoELayer.from_pretrained("org/name")
    assert fetched() == ["config.json"]
    (remote / "config.json").write_text(config)
    with pytest.raises(Exception, match="the MoE layers are 1-3"):
        MoELayer.from_pretrained("org/name", 7)
    assert fetched() == ["config.json", INDEX]


def test_with_no_index_every_shard_is_downloaded(remote, fetched):
    (remote / INDEX).unlink()
    MoELayer.from_pretrained("org/name", 3)
    assert len(fetched()) == 4


@pytest.mark.parametrize(
    ("case", "weights"), [("deepseek_v3-int4", "int4_grouped"), ("deepseek_v3-fp8", "fp8")]
)
def test_asking_for_the_stored_format_keeps_every_value(case, weights):
    stored = MoELayer.from_pretrained(CASES / case)
    asked = MoELayer.from_pretrained(CASES / case, weights=weights)
    for name in stored.shapes:
        assert_array_equal(asked.get_parameter(name), stored.get_parameter(name))
