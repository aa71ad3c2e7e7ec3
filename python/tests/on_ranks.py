"""What test_distributed.py runs on each rank of torchrun. Smaller groups are its first ranks."""

import copy
import io
import os
import pickle
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import moekit
import moekit.torch as mt
from moekit.torch import MoE

CONFIG = {
    "d_model": 24,
    "router": {"type": "sigmoid_aux_free", "top_k": 2},
    "experts": {"count": 9, "hidden": 13, "bias": True},
    "shared_experts": {"count": 1},
}
COUNTS = {1: [16], 2: [5, 11], 3: [0, 7, 9], 4: [6, 1, 0, 9]}


def tokens(seed, count=16):
    return torch.randn(count, 24, generator=torch.Generator().manual_seed(seed))


def own(rows, group, counts=None):
    return rows.split(counts or COUNTS[group.size()])[group.rank()]


def pair(group, **options):
    """A whole layer, and this rank's part of it."""
    source = moekit.MoELayer(CONFIG)
    losses = {"balance_loss": 0.5, "z_loss": 0.1}
    return MoE(source, **losses), MoE(source, **losses, process_group=group, **options)


def passes(layer, x):
    x = x.clone().requires_grad_()
    y, auxiliary = layer(x, return_auxiliary_loss=True)
    (y.sin().sum() + auxiliary).backward()
    return y, x.grad


def assert_same_passes(whole, part, x, group, counts=None):
    for got, expected in zip(passes(part, own(x, group, counts)), passes(whole, x), strict=True):
        assert_close(got, own(expected, group, counts))
    for name, parameter in part.named_parameters():
        expected = whole.get_parameter(name).grad
        held = expected[part.held_experts] if name.startswith("experts.") else expected
        assert_close(parameter.grad, held)


def step(layer, optimizer):
    norm = nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    layer.update_router()
    return norm


def train(group, steps, saved=None, **options):
    """Trains beside one process, and returns a checkpoint."""
    layers = whole, part = pair(group, **options)
    optimizers = [torch.optim.AdamW(layer.parameters(), 0.01) for layer in layers]
    if saved:
        for layer, optimizer in zip(layers, optimizers, strict=True):
            layer.load_state_dict(saved[0])
            mt.load_optimizer_state_dict(layer, optimizer, copy.deepcopy(saved[1]))
    for seed in steps:
        assert_same_passes(whole, part, tokens(seed), group)
        assert_close(step(part, optimizers[1]), step(whole, optimizers[0]))
    assert part.lifetime_load.counts.tolist() == whole.lifetime_load.counts.tolist()
    checkpoint = part.state_dict(), mt.optimizer_state_dict(part, optimizers[1])
    assert_close(checkpoint[0], whole.state_dict())
    assert_close(checkpoint[1]["state"], optimizers[0].state_dict()["state"])
    return checkpoint


def send_all_tokens_to_one_rank(group):
    whole, part = pair(group)
    for layer in whole, part:
        layer.router.selection_bias[-2:] = 10
    assert_same_passes(whole, part, tokens(0, 7), group, [0, 3, 4])
    assert part.lifetime_load.counts[-2:].tolist() == [7, 7]


def create_in_every_way(group):
    torch.manual_seed(group.rank())
    part = MoE(CONFIG, process_group=group, combine="rows").eval()
    torch.manual_seed(0)
    whole = MoE(CONFIG).eval()
    assert len(part.experts.down) == len(part.held_experts) < 9
    path = f"layer{group.rank()}.safetensors"
    part.to_layer().save(path)
    loaded = MoE.from_pretrained(path, process_group=group, combine="rows").eval()
    x = tokens(0)
    for layer in part, loaded, copy.deepcopy(part):
        assert torch.equal(layer(own(x, group)), own(whole(x), group))
    x = x.bfloat16()
    assert torch.equal(part.bfloat16()(own(x, group)), own(whole.bfloat16()(x), group))
    frozen = copy.deepcopy(part).freeze("int8")
    assert torch.equal(frozen(own(x, group)), own(whole.freeze("int8")(x), group))
    assert (frozen.to_layer()(x.float()) == whole.to_layer()(x.float())).all()
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(part)


class Model(nn.Sequential):
    def forward(self, x):
        y, auxiliary = self[1](self[0](x), return_auxiliary_loss=True)
        return y.square().mean() + auxiliary


def wrap_for_data_parallelism(group):
    def model(**options):
        torch.manual_seed(0)
        return Model(nn.Linear(24, 24), MoE(CONFIG, balance_loss=1.0, z_loss=1.0, **options))

    first = mt.data_parallel(model(process_group=group))
    whole, part = model(), DistributedDataParallel(copy.deepcopy(first.module), process_group=group)
    x = tokens(0)
    whole(x).backward()
    part(x.chunk(group.size())[group.rank()]).backward()
    assert_close(part.module[0].weight.grad, whole[0].weight.grad)
    layer = part.module[1]
    assert_close(layer.router.weight.grad, whole[1].router.weight.grad)
    assert_close(layer.experts.down.grad, whole[1].experts.down.grad[layer.held_experts])


def use_the_tools_of_pytorch(group):
    whole, part = pair(group)
    optimizer, scaler = torch.optim.AdamW(part.parameters()), torch.amp.GradScaler("cpu", 4)
    scaler.scale(part(tokens(0), return_auxiliary_loss=True)[0].sum()).backward()
    part.experts.down.grad[0, 0, 0] = torch.inf if group.rank() == 1 else 0
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2 and not optimizer.state

    for average, value in zip(part.state_dict().values(), whole.state_dict().values(), strict=True):
        average.data[:].lerp_(3 * value, 0.5)
    assert_close(part.experts.down, 2 * whole.experts.down[part.held_experts])

    for kind in torch.optim.AdamW, lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.1):
        optimizer = kind(part.parameters())
        optimizer.zero_grad()
        passes(part, tokens(group.rank()))
        optimizer.step()
        state = dict(zip("mo", get_state_dict(part, optimizer), strict=True))
        dcp.async_save(state, checkpoint_id="checkpoint", process_group=group).result()
        other = pair(group, expert_load=range(9))[1]
        resumed = kind(other.parameters())
        state = dict(zip("mo", get_state_dict(other, resumed), strict=True))
        dcp.load(state, checkpoint_id="checkpoint", process_group=group)
        set_state_dict(other, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
        assert_close(other.state_dict(), part.state_dict())
        pairs = (other, resumed), (part, optimizer)
        assert_close(*(mt.optimizer_state_dict(*each)["state"] for each in pairs))

    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    passes(other, tokens(0))
    with pytest.raises(RuntimeError, match="which another rank holds"):
        resumed.step()


def train_replicas(group):
    mesh = DeviceMesh.from_group(group, "cpu")
    with pytest.raises(RuntimeError, match="FSDP cannot shard"):
        fully_shard(MoE(CONFIG, process_group=group), mesh=mesh)
    for wrap in (
        lambda layer: fully_shard(layer, mesh=mesh),
        lambda layer: DistributedDataParallel(layer, process_group=group),
    ):
        source = moekit.MoELayer(CONFIG)
        whole, replica = MoE(source), MoE(source)
        wrapped = wrap(replica)
        optimizer = torch.optim.SGD([*whole.parameters(), *replica.parameters()], 0.5)
        for x in map(tokens, range(3)):
            whole(x).square().mean().backward()
            wrapped(x.chunk(group.size())[group.rank()]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():  # This leaves FSDP's parameters gathered.
                wrapped.eval()(x)
            wrapped.train()
            assert replica.update_router() == whole.update_router()
        assert torch.equal(replica.router.selection_bias, whole.router.selection_bias)
        assert_close(wrapped(x), whole(x))


def make_mistakes(group):
    odd = group.rank() == 1
    with pytest.raises(ValueError, match="d_model: rank 0 has 24, but rank 1 has 32"):
        MoE(CONFIG | {"d_model": 32 if odd else 24}, process_group=group)
    layer = MoE(CONFIG, process_group=group)
    with pytest.raises(ValueError, match="rank 1: the input is"):
        layer(torch.ones(2, 23 if odd else 24))
    with pytest.raises(ValueError, match="mask"):
        layer(tokens(0), mask=torch.ones(3 if odd else 16, dtype=torch.bool))
    y = layer(tokens(0))
    with pytest.raises(RuntimeError, match="out of step"):
        y.sum().backward() if odd else layer(tokens(0))
    with pytest.raises(RuntimeError, match="out of step"):
        layer(tokens(0)) if odd else layer.state_dict()
    with pytest.raises(ValueError, match="must hold all 9 experts"):
        layer.load_state_dict(dict(layer.named_parameters()))
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert_close(compiled(tokens(0)), layer(tokens(0)))
    kept = layer if odd else None  # Alive on one rank alone.
    layer = MoE(CONFIG, process_group=group)
    with pytest.raises((TypeError, ValueError), match="meta"):
        layer.to("meta" if odd else "cpu")(tokens(0))
    del kept
    with pytest.raises(RuntimeError, match="would mix the experts"):
        dist.broadcast(MoE(CONFIG, process_group=group).experts.down.data, 0, group)
    with pytest.raises(ValueError, match="find_unused_parameters"):
        mt.data_parallel(layer, find_unused_parameters=True)


def lose_a_rank(group):
    layer = MoE(CONFIG, process_group=group)
    layer(tokens(0))
    if group.rank() == 3:
        sys.stdout.flush()
        os._exit(0)  # Any other status would make torchrun stop the others itself.
    with pytest.raises(RuntimeError, match=f"rank {group.rank()}: a layer's forward pass"):
        layer(tokens(0))


def main():
    limit = timedelta(minutes=5)
    dist.init_process_group(
        "gloo", f"file://{os.getcwd()}/store", limit, 4, int(os.environ["RANK"])
    )
    groups = {size: dist.new_group(range(size), limit) for size in COUNTS}
    rank = dist.get_rank()
    for size, group in groups.items():
        if rank < size:
            saved = train(group, range(10))
    if rank < 3:
        train(groups[3], range(10, 13), saved, expert_load=[9, 8, 7, 1, 1, 1, 1, 1, 1])
        send_all_tokens_to_one_rank(groups[3])
        create_in_every_way(groups[3])
        make_mistakes(groups[3])
        use_the_tools_of_pytorch(groups[3])
    wrap_for_data_parallelism(groups[4])
    train_replicas(groups[4])
    print(f"rank {rank} matched")
    lose_a_rank(groups[4])
    sys.stdout.flush()
    os._exit(0)  # The groups are broken, and cannot be closed.


main()
