"""`save_pretrained` for a model that `load_model` has packed."""

import inspect
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch

from moekit import _core
from moekit.torch._packed import PackedTensor


def save_pretrained(model: Any, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """`stock` is transformers' own method."""
    if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
        stock(model, *args, **kwargs)
        return
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    given = call.arguments
    for option in "variant", "push_to_hub", "distributed_checkpoint":
        if given.get(option):
            raise ValueError(f"a packed model cannot be saved with {option}=")
    state = given.get("state_dict") or model.state_dict()
    if any(".base_layer." in name for name in state):
        raise ValueError("the model has adapters: save the PeftModel, or merge_and_unload it")
    if not model.should_save_on_this_rank(given.get("is_main_process", True)):
        return
    with closing(_core.FolderWriter(given["save_directory"])) as folder:
        rest = {}
        for name, tensor in state.items():
            if isinstance(tensor, PackedTensor):
                module, slot = name.rpartition(".")[0], tensor.slot.name
                folder.add(f"{module}.{slot.rpartition('.')[2]}", tensor.engine.layer, slot)
            else:
                rest[name] = tensor
        # One file of the rest, whose replacement commits the save, under the modules' names.
        given.update(
            save_directory=folder.staging, max_shard_size=2**62, save_original_format=False
        )
        model.hf_quantizer.saving = rest, {_core.PACKED_FILE_KEY: folder.packed_file}
        try:
            stock(*call.args, **call.kwargs)
        finally:
            del model.hf_quantizer.saving
        folder.commit(torch.get_num_threads())
