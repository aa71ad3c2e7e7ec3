"""CUDA tensors give what CPU tensors do. Skipped without a GPU, real or emulated."""

import copy
import gc
import pickle

import pytest
import torch
import torch.distributed as dist
from gpus import EmulatedGpu, RealGpu, has_real_gpu, is_emulated
from test_transformers import TOKENS, assert_near, experts_of, results, tiny
from torch.utils.checkpoint import checkpoint

import moekit
from moekit import _core
from moekit.torch import MoE, empty_cache

CONFIG = {"d_model": 24, "router": {"top_k": 2}, "experts": {"count": 8, "hidden": 16}}
VARIANTS = {
    "lent": {},
    "odd": {"experts": {"hidden": 13, "bias": True}, "shared_experts": {"count": 1, "gated": True}},
    "biased": {"router": {"type": "sigmoid_aux_free", "bias_update_rate": 0.3}},
    "scaled": {"router": {"expert_scale": True, "input_norm": True}},
    "host_router": {"router": {"type": "expert_choice"}},
    "int8": {"experts": {"weights": "int8"}},
}
real_only = pytest.mark.skipif(not has_real_gpu(), reason="needs a real GPU")


@pytest.fixture
def gpu(monkeypatch):
    if is_emulated():
        emulated = EmulatedGpu(monkeypatch)
        yield emulated
        emulated.close()
    elif has_real_gpu():
        yield RealGpu(monkeypatch)
    else:
        pytest.skip("needs a GPU and a CUDA build")
    gc.collect()  # Freeing memory would break a later capture.


def new_layer(variant="lent", **options):
    changes = {key: CONFIG.get(key, {}) | value for key, value in VARIANTS[variant].items()}
    torch.manual_seed(0)
    return MoE(CONFIG | changes, **options)


def tokens(count=10, seed=1):
    return torch.randn(2, count // 2, 24, generator=torch.Generator().manual_seed(seed))


def passes(layer, x, **options):
    like = next(layer.parameters())
    layer.zero_grad()
    x = x.to(like).detach().requires_grad_()
    y = layer(x, **options)
    y, loss = y if isinstance(y, tuple) else (y, y.new_zeros(()))
    (y.float().square().sum() + 3 * loss).backward()
    found = {name: p.grad for name, p in layer.named_parameters()}
    found |= {"y": y.detach(), "x": x.grad, "loss": loss.detach()}
    assert {tensor.device for tensor in found.values()} == {like.device}
    return {name: tensor.float().cpu() for name, tensor in found.items()}


def on_both(gpu, module, body):
    """What `body` returns for a copy of `module` on the GPU, and for one on the CPU."""
    expected = body(copy.deepcopy(module))
    with gpu.active():
        return body(copy.deepcopy(module).to(gpu.device)), expected


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("count", [0, 10, 150])
def test_both_passes_match_the_cpu(gpu, variant, count):
    found, expected = on_both(gpu, new_layer(variant), lambda m: passes(m, tokens(count)))
    assert_near(found, expected, 5e-2 if variant == "int8" else 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types_and_autocast(gpu, dtype):
    assert_near(*on_both(gpu, new_layer().to(dtype), lambda m: passes(m, tokens(150))), 3e-2)

    def autocast(layer):
        with torch.autocast(layer.router.weight.device.type, dtype):
            return passes(layer, tokens())

    assert_near(*on_both(gpu, new_layer(), autocast), 3e-2)


def test_masks_strides_and_auxiliary_losses(gpu):
    def body(layer):
        mask = (torch.arange(10).view(2, 5) % 4 != 0).to(layer.router.weight.device)
        x = tokens().mT.contiguous().mT
        return passes(layer, x, mask=mask, return_auxiliary_loss=True)

    found, expected = on_both(gpu, new_layer(sequence_balance_loss=0.1, z_loss=0.1), body)
    assert expected["loss"] > 0
    assert_near(found, expected)


@pytest.mark.parametrize("variant", ["lent", "odd", "biased", "scaled", "host_router"])
def test_follows_a_fused_optimizer_and_counts_the_load(gpu, variant):
    def train(layer):
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.2, fused=True)
        x, found = tokens().to(layer.router.weight.device), {}
        for step in range(3):
            layer.train()(x).square().mean().sqrt().backward()
            with torch.no_grad():
                layer.eval()(x)
                optimizer.step()
                optimizer.zero_grad()
                found[f"ratio {step}"] = torch.tensor(layer.update_router())
                found[f"y {step}"] = layer(x).cpu()
        assert layer.lifetime_load.tokens == 30
        return found | {"load": torch.from_numpy(layer.lifetime_load.counts).float()}

    assert_near(*on_both(gpu, new_layer(variant), train), 1e-3)


@pytest.mark.parametrize("variant", ["lent", "odd"])
def test_sees_writes_and_new_tensors(gpu, variant):
    @torch.no_grad()
    def body(layer):
        x, found = tokens().to(layer.router.weight.device), {}
        layer.eval()(x)
        layer.experts.down.data.mul_(2)
        found["data"] = layer(x).cpu()
        layer.experts.down.data = -layer.experts.down.data
        found["replaced"] = layer(x).cpu()
        found["ids"] = torch.from_numpy(layer.route(x).ids).float()
        found["frozen"] = pickle.loads(pickle.dumps(layer.freeze()))(x).cpu()
        return found | {"saved": torch.from_numpy(layer.to_layer()(tokens().numpy()))}

    assert_near(*on_both(gpu, new_layer(variant), body))


def test_passes_may_overlap_and_be_recomputed(gpu):
    def body(layer):
        x = tokens().to(layer.router.weight.device)
        y = checkpoint(layer, layer(x), use_reentrant=False)
        (y.square().sum() + layer(-x).sum()).backward()
        assert layer.lifetime_load.tokens == 30
        return {name: p.grad.cpu() for name, p in layer.named_parameters()}

    assert_near(*on_both(gpu, new_layer("odd"), body))


def test_moves_between_streams_and_back_to_the_cpu(gpu):
    layer = new_layer("odd")
    expected = passes(layer, tokens())
    with gpu.active():
        passes(layer.to(gpu.device), tokens(seed=2))
        with gpu.other_stream():
            assert_near(passes(layer, tokens()), expected)
        assert layer.lifetime_load.tokens == 30
    assert_near(passes(layer.cpu(), tokens()), expected)


@pytest.mark.skipif(not is_emulated(), reason="only the emulator can hold work back")
@torch.no_grad()
def test_a_pass_relies_on_no_work_of_another_stream(gpu):
    layer, x = new_layer("odd").eval(), tokens()
    expected = 2 * layer(x)
    with gpu.active(), gpu.held_back() as queue:
        for _ in range(2):  # Until no memory has to be freed, which waits for every stream.
            layer(x), queue(lambda: layer(x))
        for name, tensor in layer.named_parameters():
            tensor.mul_(2 if ".down" in name else 1)
        late = queue(lambda: layer(x))
        late.fill_(torch.nan)
        assert_near({"y": layer(x)}, {"y": expected})
        assert late.isnan().all()
    assert_near({"y": late}, {"y": expected})


@pytest.mark.parametrize("variant", ["lent", "odd", "biased"])
def test_a_graph_replays_both_passes_with_new_weights(gpu, variant):
    """Capture fails if anything waits or uses the host, and misses work on another stream."""
    reference = new_layer(variant)
    with gpu.active():
        layer = copy.deepcopy(reference).to(gpu.device)
        x, grad_y = tokens().to(gpu.device).requires_grad_(), tokens(seed=2).to(gpu.device)

        def both():
            y = layer(x)
            return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], grad_y)

        with gpu.other_stream():
            both()
        results, replay = gpu.capture(both)
        passes(layer, tokens(150))  # Must leave the graph's memory alone.
        empty_cache()
        with torch.no_grad():
            for tensor in (x, *layer.parameters(), *reference.parameters()):
                tensor.mul_(1.25)
        replay()
        assert layer.lifetime_load.tokens == 170
    inputs = [x.detach().cpu().requires_grad_(), *reference.parameters()]
    y = reference(inputs[0])
    expected = y, *torch.autograd.grad(y, inputs, grad_y.cpu())
    assert_near(dict(enumerate(t.cpu() for t in results)), dict(enumerate(expected)))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_says_what_a_graph_cannot_hold(gpu):
    with gpu.active():
        x = tokens().to(gpu.device)
        layer = new_layer(z_loss=0.1).to(gpu.device)
        with pytest.raises(RuntimeError, match="once before you capture"):
            gpu.capture(lambda: layer(x, return_auxiliary_loss=True))
        layer(x, return_auxiliary_loss=True)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            gpu.capture(lambda: layer(x, return_auxiliary_loss=True))


def test_reuses_the_memory_of_activations_and_lends_the_weights(gpu):
    size = 32
    config = CONFIG | {"d_model": size, "experts": {"count": 8, "hidden": size}}
    with gpu.active():
        layer, x = MoE(config).to(gpu.device), torch.randn(4 * size, size)
        empty_cache()
        for _ in range(3):
            passes(layer, x)
        settled = gpu.used_bytes
        other = MoE(config).to(gpu.device)
        passes(other, x)
        assert gpu.used_bytes - settled < other.experts.down.nbytes
        settled = gpu.used_bytes
        passes(layer, x)
        assert gpu.used_bytes == settled
        empty_cache()
        assert gpu.used_bytes < settled


def test_packed_weights_are_in_pytorchs_memory(gpu):
    with gpu.active():
        layer = new_layer().to(gpu.device).freeze("int8")
        packed = gpu.used_bytes
        assert packed >= 8 * 3 * 24 * 16
        del layer
        gc.collect()
        assert gpu.used_bytes <= packed - 8 * 3 * 24 * 16


def test_survives_pytorch_running_out_of_memory(gpu, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with gpu.active(), gpu.other_stream():
        layer = new_layer().to(gpu.device)
        expected = passes(layer, tokens())
        with monkeypatch.context() as patch:
            patch.setattr(moekit.torch._cuda, "allocate", refuse)
            with pytest.raises(MemoryError, match="CUDA out of memory"):
                passes(layer, tokens(4000))
        assert_near(passes(layer, tokens()), expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_transformers_experts_match(gpu, family):
    def body(experts):
        device = experts.down_proj.device
        x = torch.linspace(-2, 2, 5 * 32, device=device).sin().view(5, 32).requires_grad_()
        gates = torch.linspace(0.1, 1, 10, device=device).view(5, 2).requires_grad_()
        ids = torch.tensor([[0, 8], [3, 3], [2**32, -1], [-7, 5], [7, 1]], device=device)
        y = experts(x, ids, gates)
        y.square().sum().backward()
        found = {name: p.grad.cpu() for name, p in experts.named_parameters()}
        return found | {"y": y.cpu(), "x": x.grad.cpu(), "gates": gates.grad.cpu()}

    assert_near(*on_both(gpu, experts_of(tiny(family, "moekit")), body))


@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.parametrize("packed_first", [False, True])
def test_an_accelerated_model_matches_wherever_it_was_packed(gpu, weights, packed_first):
    reference = moekit.accelerate(tiny("mixtral", num_hidden_layers=1), weights)
    expected = {"logits": reference(TOKENS).logits} | reference.state_dict()
    load = moekit.expert_load(reference)
    model = tiny("mixtral", num_hidden_layers=1)
    if packed_first:
        moekit.accelerate(model, weights)
    with gpu.active():
        model = copy.deepcopy(moekit.accelerate(model.to(gpu.device), weights))
        found = {"logits": model(TOKENS.to(gpu.device)).logits} | model.state_dict()
        assert all(
            (counts == load[name]).all() for name, counts in moekit.expert_load(model).items()
        )
    assert_near({k: v.cpu() for k, v in found.items()}, expected, 3e-2 if weights else 1e-4)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_adapters_match(gpu, family, packed):
    def body(experts):
        like, random = experts.down_proj, torch.Generator().manual_seed(0)
        shapes = (5, 32), (5, 8), (8, 4, 32), (8, 48, 4), (8, 3, 24), (8, 32, 3)
        tensors = [torch.randn(shape, generator=random).to(like.device) / 4 for shape in shapes]
        x, scores, *factors = (tensor.requires_grad_() for tensor in tensors)
        gates, ids = scores.topk(2)
        y = experts(x, ids, gates, adapters={"gate_up_proj": factors[:2], "down_proj": factors[2:]})
        y.square().sum().backward()
        return {i: tensor.grad.cpu() for i, tensor in enumerate(tensors)} | {"y": y.cpu()}

    experts = experts_of(tiny(family, "moekit", initializer_range=0.2))
    assert_near(*on_both(gpu, moekit.accelerate(experts) if packed else experts, body))


def test_a_model_loads_onto_the_gpu_and_saves_from_it(gpu, tmp_path):
    tiny("mixtral", num_hidden_layers=1).save_pretrained(tmp_path / "original")
    reference = moekit.load_model(tmp_path / "original", "int8", "int8")
    expected = results(reference)
    with gpu.active():
        model = moekit.load_model(tmp_path / "original", "int8", "int8").to(gpu.device)
        assert_near({k: v.cpu() for k, v in results(model).items()}, expected, 0.1)
        model.save_pretrained(tmp_path / "saved")
    assert torch.equal(results(moekit.load_model(tmp_path / "saved"))["logits"], expected["logits"])


def test_a_process_group_takes_the_same_calls(gpu, tmp_path):
    expected = passes(new_layer("odd"), tokens())
    backend = "nccl" if isinstance(gpu, RealGpu) else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/ranks", rank=0, world_size=1)
    try:
        layer = new_layer("odd", process_group=dist.group.WORLD)
        with gpu.active():
            assert_near(passes(layer.to(gpu.device), tokens()), expected)
            assert layer.lifetime_load.tokens == 10
    finally:
        dist.destroy_process_group()


@real_only
def test_compiles():
    layer = new_layer().cuda()
    expected = passes(layer, tokens())
    layer.compile(fullgraph=True, backend="aot_eager")
    assert_near(passes(layer, tokens()), expected)


@real_only
def test_refuses_tensors_on_different_devices():
    with pytest.raises(
        ValueError, match="the input is on cuda:0, but the layer has weights on cpu"
    ):
        new_layer()(tokens().cuda())
    with pytest.raises(
        ValueError, match="the input is on cpu, but the layer has weights on cuda:0"
    ):
        new_layer().cuda()(tokens())


def test_a_layer_in_main_memory_refuses_a_cuda_array():
    class OnGpu:
        def __dlpack_device__(self):
            return 2, 0

    layer = moekit.MoELayer(CONFIG)
    with pytest.raises(TypeError, match="is on a GPU, but MoELayer takes arrays in main memory"):
        layer(OnGpu())
    with pytest.raises(ValueError, match='"highway" works in main memory, and takes no CUDA'):
        layer._core.route(([], 1, 0), torch.zeros(1, 24), None, None, None, 0, None)


@pytest.mark.skipif(is_emulated() or has_real_gpu(), reason="there is a GPU")
def test_parameters_on_a_gpu_never_fall_back_to_the_cpu():
    config = new_layer()._handle.engine.config_text("f32", torch.device("cuda"))
    with pytest.raises((ValueError, RuntimeError), match=r"MOEKIT_CUDA=1|needs an NVIDIA GPU"):
        _core.Layer.create_borrowing(config, [], None)
