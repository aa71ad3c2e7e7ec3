"""The layer as a PyTorch module."""

from moekit.torch._module import MoE, update_routers

__all__ = ["MoE", "update_routers"]
