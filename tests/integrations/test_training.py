"""The drop-ins' gradients, and a patched model's losses and gradients against the unpatched model's."""

import copy
import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from kdsl.integrations._substitution import substitute
from kdsl.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func
from kdsl.integrations.moe import mix_experts
from tests.stock_layer_models import attend_with_dropout

transformers = pytest.importorskip("transformers")

from kdsl.integrations.transformers import patch  # noqa: E402
from tests.integrations.test_transformers import FAMILIES, Watch, batch, tiny  # noqa: E402

assert_close = functools.partial(torch.testing.assert_close, rtol=3e-4, atol=3e-4)
patch = functools.partial(patch, precompile=0)


def leaves(device, dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(each, generator=generator).to(device, dtype).requires_grad_() for each in shapes]


def with_gradients(result, inputs):
    upstream = torch.arange(result.numel(), device=result.device).cos().view(result.shape)
    return [each.float() for each in (result, *torch.autograd.grad((result * upstream).sum(), inputs))]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("is_packed", "p"), [(False, 0.3), (False, 0.0), (True, 0.0), (True, 0.3)])
def test_flash_attn_trains(device, is_packed, p):
    q, k, v = leaves(device, torch.float16, (2, 5, 4, 16), (2, 7, 2, 16), (2, 7, 2, 16))
    slopes = torch.tensor([0.5, 0.1, 0.25, 0.0], device=device)
    options = {"causal": True, "softcap": 2.0, "window_size": (4, -1), "alibi_slopes": slopes}
    torch.manual_seed(3)
    seed = torch.randint(2**63 - 1, (), device=device)
    torch.manual_seed(3)
    if is_packed:
        cu_q, cu_k = (torch.tensor([0, count, 2 * count], dtype=torch.int32, device=device) for count in (5, 7))
        got = flash_attn_varlen_func(*(each.flatten(0, 1) for each in (q, k, v)), cu_q, cu_k, 5, 7, p, **options)
    else:
        got = flash_attn_func(q, k, v, p, **options)
    same = {"cap": 2.0, "window": 5, "slope": slopes.expand(2, -1)}
    wanted = torch.stack([attend_with_dropout(q[b], k[b], v[b], b, seed, p, **same)[0] for b in range(2)])
    assert_close(*(with_gradients(each.view(q.shape), (q, k, v)) for each in (got, wanted)), rtol=6e-3, atol=6e-3)


def test_each_call_drops_other_weights():
    q = torch.ones(1, 6, 1, 16, dtype=torch.float16)
    assert not torch.equal(flash_attn_func(q, q, q, 0.5), flash_attn_func(q, q, q, 0.5))


def test_experts_train_with_one_idle_and_a_choice_of_none(device):
    x, gates, gate_up, down = inputs = leaves(device, torch.float32, (5, 12), (5, 2), (3, 14, 12), (3, 12, 7))
    ids = torch.tensor([[0, 2], [2, 0], [2, 3], [2, 0], [-1, 2]], device=device)
    gate, up = torch.einsum("mk,enk->men", x, gate_up).chunk(2, -1)
    weights = ((ids[..., None] == torch.arange(3, device=device)) * gates[..., None]).sum(1)
    wanted = torch.einsum("me,men,ekn->mk", weights, torch.nn.functional.silu(gate) * up, down)
    assert_close(*(with_gradients(each, inputs) for each in (mix_experts(x, ids, *inputs[1:]), wanted)))
    with torch.no_grad():
        assert_close(mix_experts(x, ids, *inputs[1:]), wanted)


def test_experts_read_nothing_on_the_host():
    with torch._subclasses.FakeTensorMode():  # whose tensors have no values to read
        x, gates, gate_up, down = leaves("cpu", torch.bfloat16, (5, 16), (5, 2), (3, 32, 16), (3, 16, 16))
        mix_experts(x, gates.long(), gates, gate_up, down).sum().backward()
    assert down.grad.shape == down.shape


def small(family="llama", attention="sdpa", **changes):
    first = {name: value[:1] for name, value in FAMILIES[family].items() if name == "layer_types"}
    return tiny(family, attention, num_hidden_layers=1, **first, **changes).train()


def loss_and_gradients(model, tokens=None, **more):
    tokens = tokens or batch(next(model.parameters()).device)
    labels = tokens["input_ids"].masked_fill(tokens["attention_mask"].cumsum(1) < 2, -100)  # no pad predicts a token
    loss = model(**tokens, labels=labels, use_cache=False, **more).loss
    loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return loss, {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in gradients.items()}


def assert_trains_alike(make, *kernels, run=loss_and_gradients, **tolerances):
    wanted = run(make(lambda model, **_: model))
    with Watch() as watch:
        assert_close(run(make(patch)), wanted, **tolerances)
    for kernel in kernels:
        assert any(name.startswith(f"{kernel}_backward") for name in watch.seen), (kernel, watch.seen)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("family", "attention", "kernels"),
    [
        ("llama", "sdpa", ["rms_norm", "rotary", "masked_attention", "glu"]),
        ("gemma2", "eager", ["masked_attention"]),
        ("mixtral", "sdpa", ["grouped_linear", "act_and_mul", "combine_experts"]),
        ("gpt_oss", "eager", ["sink_attention", "grouped_linear"]),
        ("mamba2", "eager", ["state_space_dual"]),
        ("qwen3_next", "sdpa", ["gated_delta_rule", "grouped_linear"]),
    ],
)
def test_a_model_trains(family, attention, kernels, device):
    assert_trains_alike(lambda change: change(small(family, attention).to(device)), *kernels)


def test_under_autocast_with_no_padding(device):
    def run(model):
        with torch.autocast(device, torch.float16):
            return loss_and_gradients(model, batch(device, padded=False))

    kernels = ("dropout_attention", "rotary")
    assert_trains_alike(lambda change: change(small().to(device)), *kernels, run=run, rtol=0.02, atol=3e-3)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_adapters_with_checkpointing(is_reentrant):
    peft = pytest.importorskip("peft")

    def make(change):
        model = change(small())
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        config = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.2, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    assert_trains_alike(make, "glu", "masked_attention")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("more", [{}, {"num_items_in_batch": torch.tensor(11)}])
def test_a_fused_loss_with_a_cap_and_tied_weights(more):
    model = functools.partial(small, "gemma2", "eager", final_logit_softcapping=2.0)
    run = functools.partial(loss_and_gradients, **more)
    assert_trains_alike(lambda change: change(model(), fused_loss=True), "linear_cross_entropy", run=run)


def test_a_fused_loss_works_out_its_gradients_in_the_forward(device):
    assert_trains_alike(lambda change: change(small().to(device), fused_loss=True), "cross_entropy")


def test_a_linear_kernel_saves_no_input_and_still_has_a_second_derivative():
    (x,), factor, saved = leaves("cpu", torch.float64, (3, 4)), torch.linspace(1, 2, 4), []

    def scaled(x):
        return substitute(torch.mul, torch.mul, True, x, factor, is_linear=True)

    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: saved.append(each.data_ptr()) or each, lambda each: each
    ):
        scaled(x)
    assert saved and x.data_ptr() not in saved
    assert torch.autograd.gradgradcheck(lambda x: scaled(x).sin(), x)


def test_a_fused_loss_leaves_out_the_logits_only_in_training():
    model, ids = copy.deepcopy(patch(small(), fused_loss=True)), batch("cpu", padded=False)["input_ids"]
    fused, plain = model(ids, labels=ids), model.eval()(ids, labels=ids)
    assert fused.logits is None
    assert plain.logits.shape == (1, 6, 50)
    assert_close(fused.loss, plain.loss)


def test_a_training_step_compiles_whole():
    def backend(graph, inputs):
        code.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model, code = patch(small("mixtral")), []
    model.compile(backend=backend, fullgraph=True)
    assert_close(loss_and_gradients(model), loss_and_gradients(small("mixtral")))
    assert all(name in code[0] for name in ("rms_norm", "rotary", "masked_attention", "grouped_linear"))


def sharded(model):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def train_as_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)

    def two_steps(model):
        own = {name: each[rank : rank + 1] for name, each in batch("cpu").items()}
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        loss_and_gradients(model, own)
        optimiser.step()
        optimiser.zero_grad()
        return loss_and_gradients(model, own)

    for wrap in (DistributedDataParallel, sharded):
        assert_trains_alike(lambda change, wrap=wrap: wrap(change(small())), "rms_norm", "glu", run=two_steps)
    dist.destroy_process_group()


def test_ddp_and_fsdp2_in_two_processes(tmp_path):
    torch.multiprocessing.spawn(train_as_rank, (str(tmp_path / "store"),), nprocs=2)
