"""One of our routers inside a transformers block. It decides in main memory."""

import functools
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.dlpack import to_dlpack

from moekit import _core
from moekit._arrays import router_extras
from moekit._config import Config
from moekit.torch._base import Group
from moekit.torch._blocks import Block, ModelCall, current_call, is_recomputation
from moekit.torch._load import LoadCounter
from moekit.torch._published import Form, router_config, router_tensors, tensor_at

# Training passes whose inputs a gate remembers, for activation checkpointing to repeat them.
_REMEMBERED = 64

_shared_layer = functools.lru_cache(maxsize=64)(_core.Layer.create_router)


class _Inputs(NamedTuple):
    """All that a pass reads besides tensors with gradients."""

    mask: Any
    token_ids: Any
    extras: tuple[Any, ...]
    seed: int  # Negative at inference.


def _loan(tensors: tuple[Tensor, ...]) -> Any:
    return [to_dlpack(tensor.detach()) for tensor in tensors], torch.get_num_threads(), None


class _Route(torch.autograd.Function):
    """Returns the weights, the real tokens' logits, the router's loss and the core's pass."""

    @staticmethod
    def forward(
        ctx: Any, gate: "Gate", inputs: _Inputs, x: Tensor, given: Tensor | None, *tensors: Tensor
    ) -> Any:
        ctx.names, ctx.layer = list(gate.shapes), _shared_layer(gate.text, tuple(gate.shapes))
        rows, logits = (None if t is None else to_dlpack(t.detach()) for t in (x, given))
        ctx.done = done = _core.RouterPass(
            ctx.layer,
            _loan(tensors),
            rows,
            logits,
            inputs.mask,
            inputs.token_ids,
            inputs.seed,
            inputs.extras,
            any(ctx.needs_input_grad),
        )
        ctx.shapes = x.shape, None if given is None else given.shape
        ctx.save_for_backward(*tensors)
        own = torch.from_numpy(done.logits()) if given is None else x.new_empty(0)
        return torch.from_numpy(done.ragged()[2]), own, x.new_full((), done.loss), done

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_weights: Tensor, of_logits: Tensor, of_loss: Tensor, _: None) -> Any:
        tensors = ctx.saved_tensors
        shapes = (*ctx.shapes, *(tensor.shape for tensor in tensors))
        wanted = zip(shapes, ctx.needs_input_grad[2:], strict=True)
        grads = [of_loss.new_empty(shape) if needed else None for shape, needed in wanted]
        to_x, to_given, *rest = (None if grad is None else to_dlpack(grad) for grad in grads)
        results = {name: to for name, to in zip(ctx.names, rest, strict=True) if to is not None}
        further = to_dlpack(of_logits.contiguous()) if of_logits.numel() else None
        ctx.done.backward(
            ctx.layer,
            _loan(tensors),
            to_dlpack(of_weights.contiguous()),
            further,
            float(of_loss),
            to_x,
            to_given,
            results,
        )
        return None, None, *grads


class Gate(Group):
    """Reads the block's own tensors where they are, and holds those that the block lacks."""

    loss: Tensor | None = None  # The router's own, in the latest pass.

    def __init__(self, block: Block, router: Config, choices: int, form: Form, seed: int) -> None:
        super().__init__()
        paths = router_tensors(block)
        weight = tensor_at(block, paths["router.weight"])
        source = _core.Layer.create_router(
            router_config(router, weight.shape[1], choices, seed), []
        )
        self.block, self.router, self.form = block, router, form
        self.text = router_config(router, weight.shape[1], choices)
        self.traits, self.has_loss = source.router_traits(), source.has_router_loss()
        self.load = LoadCounter(choices, self.traits["observed"])
        self.paths: dict[str, str] = {}
        self.shapes: dict[str, list[int]] = {}  # Of all that a pass borrows.
        self.buffer_names: list[str] = []
        self._recent: OrderedDict[int, _Inputs] = OrderedDict()
        device = "cpu" if weight.is_meta else weight.device
        for name, (shape, trainable, *_) in source.specs().items():
            if not name.startswith("router.") or (name == "router.weight" and not self.scores):
                continue
            self.shapes[name] = shape
            if not trainable:
                self.buffer_names.append(name)
            if name in paths:
                self.paths[name] = paths[name]
                if (held := tensor_at(block, paths[name])).numel() != np.prod(shape):
                    raise ValueError(
                        f"the router {router['type']} needs {name} of {shape}, but the model's is "
                        f"{list(held.shape)}"
                    )
            else:
                values = torch.from_numpy(source.read(name, False)).to(device, copy=True)
                if trainable:
                    self.register_parameter(_attribute(name), nn.Parameter(values))
                else:
                    self.register_buffer(_attribute(name), values)
        self.train(block.router.training)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"loss": None, "_recent": OrderedDict()}

    @property
    def scores(self) -> bool:
        """Whether it computes the logits, and does not take the block's."""
        return bool(self.traits["scores"])

    def tensor(self, name: str) -> Tensor:
        if name in self.paths:
            return tensor_at(self.block, self.paths[name])
        return getattr(self, _attribute(name))

    def _resident(self) -> np.ndarray | None:
        if not self.traits["reads_residency"]:
            return None
        resident = np.ones(self.load.choices, bool)
        for module in self.block.experts.modules():
            if callable(ask := getattr(module, "resident", None)):
                found = ask()
                resident[: len(found)] = found
                break
        return resident

    def _inputs(self, call: ModelCall) -> _Inputs:
        # From PyTorch's generator, which checkpointing rewinds for the recomputation.
        seed = int(torch.randint(2**62, (), device="cpu")) if self.training else -1
        if is_recomputation() and self.training:
            if seed not in self._recent:
                raise RuntimeError(
                    "activation checkpointing must keep the random state, and repeat one of the "
                    f"last {_REMEMBERED} passes"
                )
            return self._recent[seed]
        offsets = state = next_state = mask = token_ids = None
        sequences = int(np.prod(call.shape[:-1]))
        if len(call.shape) > 1:
            offsets = np.arange(sequences + 1) * call.shape[-1]
        if self.traits["state_size"] and call.states is not None:
            fresh = torch.zeros(
                sequences, self.traits["state_size"], dtype=torch.float32, device="cpu"
            )
            state, next_state = call.states.get(self.block.name, fresh).numpy(), fresh.clone()
            call.states[self.block.name], next_state = next_state, next_state.numpy()
        if call.mask is not None:
            mask = call.mask.to("cpu", torch.uint8).flatten().numpy()
        if call.token_ids is not None:
            token_ids = call.token_ids.to("cpu", torch.int32).flatten().numpy()
        extras = router_extras((), None, offsets, state, next_state, self._resident())
        inputs = _Inputs(mask, token_ids, extras, seed)
        if self.training:
            self._recent[seed] = inputs
            if len(self._recent) > _REMEMBERED:
                self._recent.popitem(last=False)
        return inputs

    def forward(self, x: Tensor, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:  # type: ignore[override]
        """Takes what the block's router returned for `x`, and returns the same of our own."""
        logits, old_weights, old_ids = self.form.ordered(output)
        choices, inputs = self.load.choices, self._inputs(current_call(x))
        rows = x.reshape(-1, x.shape[-1]).to("cpu", torch.float32).contiguous()
        given = self.form.logits(logits).reshape(-1, choices).cpu().contiguous()
        tensors = [
            self.tensor(name).to("cpu", torch.float32).reshape(shape)
            for name, shape in self.shapes.items()
        ]
        flat, own_logits, loss, done = _Route.apply(
            self, inputs, rows, None if self.scores else given, *tensors
        )
        if not is_recomputation():
            self.loss = loss.to(x.device) if self.has_loss and self.training else None
            if self.training:
                self.load.on(None).add_(torch.tensor(done.load, device="cpu"))
        if self.scores:
            if inputs.mask is not None:
                real = torch.from_numpy(inputs.mask).bool()[:, None]
                own_logits = given.masked_scatter(real, own_logits)
            own_logits = own_logits.softmax(-1) if self.form.probabilities else own_logits
            logits = own_logits.to(logits).view_as(logits)
        # Not all of transformers' own implementations skip an id of no expert.
        configs = (vars(module).get("config") for module in self.block.experts.modules())
        skips = any(getattr(c, "_experts_implementation", None) == "moekit" for c in configs)
        ids, weights = _slots(done, flat, self.router["top_k"], -1 if skips else 0)
        shape = (*old_ids.shape[:-1], ids.shape[1])
        weights, ids = weights.to(old_weights).view(shape), ids.to(old_ids).view(shape)
        return self.form.ordered((logits, weights, ids))

    def update_router(self, process_group: Any = None) -> float:
        """As `MoE.update_router`."""
        buffers = {
            name: self.tensor(name).detach().view(self.shapes[name])
            for name in self.buffer_names
            if self.tensor(name).is_floating_point()
        }
        return self.load.update_router(self.text, buffers, [process_group] if process_group else [])

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.router.items())


def _attribute(name: str) -> str:
    return name.removeprefix("router.").replace(".", "_")


def _slots(done: _core.RouterPass, flat: Tensor, top_k: int, unused: int) -> tuple[Tensor, Tensor]:
    """A ragged routing as ids and weights of [T, K], or wider. An unused slot weighs 0."""
    offsets, experts, _ = done.ragged()
    counts, ids = np.diff(offsets), torch.from_numpy(experts)
    if (counts == top_k).all():
        return ids.view(-1, top_k), flat.view(-1, top_k)
    used = torch.from_numpy(np.arange(max(top_k, counts.max())) < counts[:, None])
    return (
        ids.new_full(used.shape, unused).masked_scatter(used, ids),
        flat.new_zeros(used.shape).masked_scatter(used, flat),
    )
