"""Amends or replaces the routers of a transformers model.

A block keeps its router module, whose logits transformers records. A hook hands them to a Gate.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit import _core
from moekit._config import Config, read_config
from moekit.torch._blocks import Block, blocks_of, module_of, reorder_states, watch_calls
from moekit.torch._gate import Gate
from moekit.torch._module import MoE
from moekit.torch._published import describe, router_config, sample

GATE = "moekit_gate"
_TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "moe_topk",
    "moe_top_k",
    "moe_k",
    "top_k_experts",
)
_PROJECTION_KEYS = {"linear_bias", "logit_cap", "input_norm", "input_norm_epsilon"}
# What another type of router inherits from the model's, if it has such options.
_INHERITED = (
    ("normalize",),
    ("scale",),
    ("expert_scale",),
    ("score", "selection_bias"),
    ("score",),
    ("node_groups", "max_nodes_per_token", "group_score"),
)


def set_attribute(undo: ExitStack, owner: object, name: str, value: object) -> None:
    if name in vars(owner) or name in getattr(owner, "_modules", ()):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def replace_setting(
    undo: ExitStack, owners: Iterable[object], keys: Iterable[str], old: int, new: int
) -> None:
    """Changes each attribute of those names that has the old value."""
    for owner in owners:
        for key in vars(owner).keys() & set(keys):
            value = vars(owner)[key]
            if isinstance(value, list) and set(value) == {old}:  # One for each layer.
                set_attribute(undo, owner, key, [new] * len(value))
            elif type(value) is int and value == old:
                set_attribute(undo, owner, key, new)


def settings_of(model: nn.Module) -> list[object]:
    """The configs, and the models, which copy some of their numbers for the auxiliary loss."""
    models = [module for module in model.modules() if hasattr(module, "save_pretrained")]
    configs = [vars(module).get("config") for module in model.modules()]
    return [*models, *{id(config): config for config in configs if config is not None}.values()]


def _amended(base: Config, changes: Config, choices: int) -> Config:
    if changes.get("type", base["type"]) == base["type"]:
        return base | changes
    router = {"top_k": base["top_k"]} | changes
    for keys in _INHERITED:
        wider = {key: base[key] for key in keys if key in base} | router
        try:
            _core.Layer.create_router(router_config(wider, 1, choices), [])
        except ValueError:
            continue
        router = wider
    return router


def _route(router: nn.Module, arguments: tuple[Any, ...], output: tuple[Tensor, ...]) -> Any:
    gate = router._modules[GATE]
    # Looked up here, since merely importing the compiler takes seconds.
    run = torch.compiler.disable(gate) if torch.compiler.is_compiling() else gate
    return run(arguments[0], output)


def router_loss(model: nn.Module) -> Tensor:
    """The sum of the replaced routers' own losses, such as the penalty of `relu`, in the latest
    training pass. A model that is given `labels` has already added it to its loss."""
    losses = [m.loss for m in model.modules() if isinstance(m, Gate) and m.loss is not None]
    return torch.stack([loss.to(losses[0].device) for loss in losses] or [torch.zeros(())]).sum()


def update_routers(
    model: nn.Module, process_group: "dist.ProcessGroup | None" = None
) -> dict[str, float]:
    """Calls `update_router` on each MoE and replaced router in `model`, and returns the results by
    name."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, MoE | Gate)}
    return {name: layer.update_router(process_group) for name, layer in layers.items()}


def _add_loss(model: nn.Module, _: object, output: Any) -> Any:
    if isinstance(output, dict) and output.get("loss") is not None:
        output["loss"] = output["loss"] + router_loss(model).to(output["loss"].device)
    elif isinstance(output, tuple) and output[0].ndim == 0:
        return (output[0] + router_loss(model).to(output[0].device), *output[1:])
    return output


def _hook_once(undo: ExitStack, module: nn.Module, hook: Callable[..., Any], first: bool) -> None:
    if hook not in module._forward_hooks.values():
        undo.enter_context(module.register_forward_hook(hook, prepend=first))


def _change_block(undo: ExitStack, block: Block, changes: Config, seed: int) -> int:
    """Returns the block's earlier K."""
    old, seen = block.router._modules.get(GATE), sample(block)
    family = type(block.router).__name__
    if seen is None:
        raise ValueError(
            f"moekit cannot change {family}, which does not return just logits, weights and ids"
        )
    base = old.router if isinstance(old, Gate) else describe(block, seen)
    choices, own_top_k = seen.logits.shape[1], seen.ids.shape[1]
    # With a type, nothing need be inherited.
    router = _amended(base or {"type": "softmax_top_k", "top_k": own_top_k}, changes, choices)
    _core.Layer.create_router(router_config(router, 1, choices), [])
    replace_setting(
        undo, block.module.modules(), (*_TOP_K_KEYS, "top_k"), own_top_k, router["top_k"]
    )
    now = sample(block) if old is None and changes.keys() == {"top_k"} else None
    if now is not None and now.ids.shape[1] == router["top_k"]:
        return own_top_k  # The model's own code then gives its own bits, on any device.
    if base is None and "type" not in changes:
        raise ValueError(
            f"moekit cannot amend {family}, which routes like none of its routers: "
            "name a type to replace it"
        )
    gate = Gate(block, router, choices, seen.form, seed)
    if not gate.scores and (keys := sorted(changes.keys() & _PROJECTION_KEYS)):
        raise ValueError(f"router.{keys[0]} cannot be set, as {family} computes the logits")
    if isinstance(old, Gate) and old.router["type"] == router["type"]:  # It may have been trained.
        for name, tensor in (old._parameters | old._buffers).items():
            if getattr(getattr(gate, name, None), "shape", None) == tensor.shape:
                setattr(gate, name, tensor)
    set_attribute(undo, block.router, GATE, gate)
    _hook_once(undo, block.router, _route, first=True)
    return own_top_k


def replace_routers(given: object, router: Mapping[str, Any] | str | None) -> ExitStack:
    """`router` has members of a config's section of that name, or is the name of a type.

    What is refused changes nothing. Closing the result puts the earlier routers back.
    """
    if not isinstance(router, Mapping | str | None):
        raise TypeError(f'router is {router!r}, but must be a dict such as {{"top_k": 4}}')
    if not router:
        return ExitStack()
    changes = read_config({"type": router} if isinstance(router, str) else router)
    model = module_of(given)
    blocks = blocks_of(model)
    watched = any(GATE in block.router._modules for block in blocks)
    with ExitStack() as undo:
        for seed, block in enumerate(blocks, 1):
            own_top_k = _change_block(undo, block, changes, seed)
        if "top_k" in changes:
            replace_setting(undo, settings_of(model), _TOP_K_KEYS, own_top_k, changes["top_k"])
        gates = [module for module in model.modules() if isinstance(module, Gate)]
        for handle in watch_calls(model, blocks) if gates and not watched else ():
            undo.enter_context(handle)
        if any(gate.has_loss for gate in gates):
            _hook_once(undo, model, _add_loss, first=False)
        stateful = any(gate.traits["state_size"] for gate in gates)
        if stateful and not hasattr(model, "_reorder_cache"):
            set_attribute(undo, model, "_reorder_cache", reorder_states)
        return undo.pop_all()
