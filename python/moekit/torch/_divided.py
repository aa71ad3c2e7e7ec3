"""Tensors that know that they hold one rank's experts, so that PyTorch's tools treat them right.

They are not DTensors: those must be split evenly and in order, and clipping and GradScaler refuse
them beside the ordinary tensors of the rest of a model.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves

from moekit.torch._ranks import Division

_NORMS = (torch.linalg.vector_norm, torch.norm, Tensor.norm, torch._foreach_norm)
_SAME_VALUES = (Tensor.data.__get__, Tensor.detach, Tensor.clone, Tensor.to, Tensor.float)


class Part(Tensor):
    """Has the held experts along its first dimension: a gradient, or an optimizer's state."""

    division: Division
    is_gradient = False  # Then its norm is that over all ranks.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            _check_not_mixed(func, args, kwargs)
            if not getattr(func, "__name__", "").startswith(("_foreach_", "_fused_")):
                _check_same_experts(args)
                return _finish(func, args, kwargs, args, func(*args, **kwargs))
            lists = [each for each in args if isinstance(each, list | tuple) and each]
            columns = list(zip(*lists, strict=False))
            for column in columns:
                _check_same_experts(column)
            results = func(*args, **kwargs)
            if func.__name__.endswith("_"):
                return results
            return [
                _finish(func, args, kwargs, *each) for each in zip(columns, results, strict=True)
            ]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As an ordinary tensor, which still says whose experts it has."""
        plain = self.detach().as_subclass(Tensor)
        plain.__dict__.update(_layout(tuple(self.division.held), self.division.experts, self.shape))
        return plain.__reduce_ex__(protocol)


class PartParameter(Part, nn.Parameter):
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = self.detach().as_subclass(Tensor).clone()
        return as_part(nn.Parameter(values, self.requires_grad), self.division)


def as_part(tensor: Tensor, division: Division, is_gradient: bool = False) -> Tensor:
    """Changes the class of `tensor` itself, since optimizers and autograd refer to it."""
    if type(tensor) in (Tensor, nn.Parameter):
        tensor.__class__ = Part if type(tensor) is Tensor else PartParameter
    if isinstance(tensor, Part):
        tensor.division = division
        tensor.is_gradient |= is_gradient
        with DisableTorchFunctionSubclass():
            tensor.__dict__.update(_layout(tuple(division.held), division.experts, tensor.shape))
    return tensor


@functools.lru_cache(1024)
def _layout(held: tuple[int, ...], experts: int, shape: torch.Size) -> dict[str, Any]:
    """The attributes of torch.distributed.checkpoint's CheckpointableTensor."""
    rest = [0] * (len(shape) - 1)
    return {
        "global_shape": (experts, *shape[1:]),
        "global_offsets": tuple((expert, *rest) for expert in held),
        "local_offsets": tuple((index, *rest) for index in range(len(held))),
        "local_sizes": ((1, *shape[1:]),) * len(held),
    }


def _check_not_mixed(func: Any, args: Any, kwargs: Any) -> None:
    """Refuses what takes different ranks' experts for copies, or shards, of one tensor."""
    if func in (torch.chunk, torch.flatten) and args and type(args[0]) is PartParameter:
        raise RuntimeError(
            "FSDP cannot shard experts that are already divided among ranks: create the layer "
            "without process_group, or use DistributedDataParallel"
        )
    if func in (dist.broadcast, dist.all_reduce, dist.reduce):
        groups = kwargs.get("group") or dist.group.WORLD, args[0].division.group
        if len(set.intersection(*(set(dist.get_process_group_ranks(g)) for g in groups))) > 1:
            raise RuntimeError(
                f"{func.__name__} would mix the experts of different ranks: leave out the "
                "parameters of a layer with a process_group, which sums its gradients itself"
            )


def _check_same_experts(operands: Any) -> None:
    for loaded in (t for t in operands if type(t) is Tensor and "global_offsets" in vars(t)):
        held = [offset[0] for offset in loaded.global_offsets]
        if any(isinstance(part, Part) and part.division.held != held for part in operands):
            raise RuntimeError(
                f"this state was saved for experts {held}, which another rank holds: use "
                "moekit.torch.optimizer_state_dict, or torch.distributed.checkpoint"
            )


def _finish(func: Any, args: Any, kwargs: Any, operands: Any, result: Any) -> Any:
    """What one process would get from `func`, of which `result` is this rank's share."""
    if func is torch._amp_foreach_non_finite_check_and_unscale_:
        for division in dict.fromkeys(t.division for t in args[0] if isinstance(t, Part)):
            args[1].fill_(max(division.numbers("GradScaler's check", float(args[1]))))
    part = next((operand for operand in operands if isinstance(operand, Part)), None)
    if part is None or not isinstance(result, Tensor):
        return result
    if func in _NORMS and part.is_gradient and result.ndim == 0:
        order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
        order = 2 if order in (None, "fro") else order or 1  # Counts of nonzeros are summed.
        norms = part.division.numbers("the norm of its experts' gradient", float(result))
        total = torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64), order)
        return total.to(result)
    if result.ndim == part.ndim and len(result) == len(part) and type(result) is not nn.Parameter:
        is_gradient = func == Tensor.grad.__get__ or (part.is_gradient and func in _SAME_VALUES)
        as_part(result, part.division, is_gradient)
    return result


class Whole(Tensor):
    """All ranks' experts, in a state dict. As in one process, writing it writes the parameter."""

    origin: tuple[Tensor, Tensor, Division]  # The gathered values, and this rank's part.

    @staticmethod
    def of(name: str, part: Tensor, division: Division) -> Tensor:
        with torch.inference_mode(False):  # So that it counts its versions.
            values = division.gather(name, part)
            whole = values.as_subclass(Whole)
        whole.origin = values, part.detach(), division
        return whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            wholes = [(t, t._version) for t in tree_leaves((args, kwargs)) if isinstance(t, Whole)]
            result = func(*args, **(kwargs or {}))
            for whole, version in wholes:
                values, part, division = whole.origin
                if whole._version != version:
                    part.copy_(values[division.held])
                for view in tree_leaves(result):
                    if type(view) is Tensor and view.untyped_storage() is values.untyped_storage():
                        view.__class__, view.origin = Whole, whole.origin
            return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)
