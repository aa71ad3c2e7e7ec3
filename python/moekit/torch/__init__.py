"""The layer as a PyTorch module."""

from moekit.torch._bank import Experts
from moekit.torch._distributed import (
    clip_grad_norm_,
    data_parallel,
    load_optimizer_state_dict,
    optimizer_state_dict,
)
from moekit.torch._engine import empty_cache
from moekit.torch._module import MoE
from moekit.torch._routers import replace_routers, router_loss, update_routers

__all__ = [
    "Experts",
    "MoE",
    "clip_grad_norm_",
    "data_parallel",
    "empty_cache",
    "load_optimizer_state_dict",
    "optimizer_state_dict",
    "replace_routers",
    "router_loss",
    "update_routers",
]
