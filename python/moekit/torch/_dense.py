"""The linear layers of a whole model: which of them run on our kernels, and which are packed."""

from torch import nn

from moekit._config import DenseChoice
from moekit.torch import _cuda, _packed
from moekit.torch._formats import SCALE_GROUP, check_format
from moekit.torch._linear import Linear, PackedMatrix
from moekit.torch._packed import PackedTensor
from moekit.torch._slot import Slot

# Rounding a router changes its choices, and PEFT trains the rest.
_NEVER_PACKED = {"gate", "router", "shared_expert_gate", "lora_A", "lora_B", "modules_to_save"}


def linears(model: nn.Module) -> dict[str, nn.Linear]:
    """A subclass may compute something else."""
    return {name: m for name, m in model.named_modules() if type(m) in (nn.Linear, Linear)}


def packable(model: nn.Module) -> dict[str, nn.Linear]:
    """Leaves out routers, and what the family keeps in float32."""
    kept = _NEVER_PACKED.union(
        getattr(model, "_keep_in_fp32_modules", None) or (),
        getattr(model, "_keep_in_fp32_modules_strict", None) or (),
    )
    return {
        name: module
        for name, module in linears(model).items()
        if not any(f".{part}." in f".{name}." for part in kept)
    }


def check(model: nn.Module, dense: DenseChoice) -> None:
    if not isinstance(dense, str):
        if dense not in (None, False):
            raise TypeError(f'dense must be a format such as "int8", None or False, not {dense!r}')
        return
    check_format(dense, "dense")
    for name, module in packable(model).items():
        weight = module._parameters.get("weight")
        if isinstance(weight, PackedTensor):
            if weight.format != dense:
                raise ValueError(f"{name} is already packed as {weight.format}: load it again")
        elif type(weight) is not nn.Parameter or (hasattr(module, "_hf_hook") and weight.is_meta):
            raise ValueError(
                f"dense={dense!r} cannot pack {name}.weight, which is pruned, parametrised, "
                "offloaded, sharded or quantised: make it a plain parameter"
            )


def install(module: nn.Linear, matrix: PackedMatrix, unpacks: bool) -> None:
    _packed.install(matrix, [(module, "weight")], unpacks)
    module.__class__ = Linear


def convert(model: nn.Module, dense: DenseChoice, unpacks: bool) -> None:
    """With `unpacks`, state dicts hold the values of packed weights."""
    if dense is False:
        return
    for module in linears(model).values():
        module.__class__ = Linear
    for module in packable(model).values() if dense is not None else ():
        if not isinstance(weight := module.weight, PackedTensor):
            values, gpu = Slot("weight").to_core(weight), _cuda.gpu_of(weight)
            matrix = PackedMatrix.of(weight.shape, str(dense), SCALE_GROUP, values, gpu)
            install(module, matrix, unpacks)
