"""Whatever is done to a Transformers model, before `patch` or after, it gives what the unpatched model would."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh, parallel
from torch.nn.utils import parametrize, prune

transformers = pytest.importorskip("transformers")

from transformers.models.llama import modeling_llama  # noqa: E402

from kdsl.integrations.transformers import patch  # noqa: E402
from tests.integrations.test_transformers import Watch, batch, tiny  # noqa: E402

assert_close = functools.partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)
CHANGES = {}


def change(function):
    """Takes a model and its one layer. It may return a context in which the change holds, or another model."""
    CHANGES[function.__name__] = function
    return function


def small(attention="eager", **changes):
    return tiny("llama", attention, num_hidden_layers=1, **changes)


def doubled(function):
    return functools.wraps(function)(lambda *args, **named: 2 * function(*args, **named))


@contextlib.contextmanager
def replaced(owner, name, wrap=doubled):
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(owner, name, wrap(getattr(owner, name)))
        yield


@change
def forward_hook(model, layer):
    layer.mlp.down_proj.register_forward_hook(lambda _module, _args, result: result + 2)


@change
def pre_hook_on_the_activation(model, layer):
    layer.mlp.act_fn.register_forward_pre_hook(lambda _module, args: -args[0])


@change
def hook_that_changes_a_result_in_place(model, layer):
    for module in (layer.mlp, layer.input_layernorm):
        module.register_forward_hook(lambda _module, _args, result: result.mul_(2))


@change
def hook_that_reads_the_attention_weights(model, layer):
    layer.self_attn.register_forward_hook(lambda _module, _args, result: (result[0] * result[1].std(), None))


@change
def subclass_that_reads_the_attention_weights(model, layer):
    class Reader(type(layer.self_attn)):
        def forward(self, *args, **named):
            result, weights = super().forward(*args, **named)
            return result * weights.std(), weights

    layer.self_attn.__class__ = Reader


@change
def tensors_for_numbers(model, layer):
    layer.input_layernorm.variance_epsilon = torch.tensor(0.5)
    layer.self_attn.scaling = nn.Parameter(torch.tensor(0.9))


@change
def broadcast_weights(model, layer):
    layer.input_layernorm.weight = nn.Parameter(torch.tensor(1.5))
    layer.mlp.gate_proj = nn.Linear(model.config.hidden_size, 1)


@change
def broadcast_bias(model, layer):
    layer.mlp.down_proj.bias = nn.Parameter(torch.ones(1))


@change
def layer_that_reads_the_attention_weights(model, layer):
    def forward(hidden, position_embeddings, attention_mask, **_):
        return hidden * layer.self_attn(hidden, position_embeddings, attention_mask)[1].std()

    layer.forward = forward


@change
def hook_that_adds_to_the_mask(model, layer):
    def biased(_module, args, named):
        return args, named | {"attention_mask": named["attention_mask"] + torch.arange(24).view(4, 1, 6).sin()}

    layer.register_forward_pre_hook(biased, with_kwargs=True)


@change
def global_hook(model, layer):
    return nn.modules.module.register_module_forward_hook(lambda m, _, y: y + 1 if m is layer.mlp.up_proj else y)


@change
def backward_hook(model, layer):
    layer.mlp.up_proj.register_full_backward_hook(lambda _module, gradients, _: (3 * gradients[0],))


@change
def lora(model, layer):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["up_proj", "down_proj", "q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


@change
def pruning(model, layer):
    for module in (layer.mlp.gate_proj, layer.input_layernorm):
        prune.l1_unstructured(module, "weight", 0.5)
        module.weight_orig.data.mul_(2)  # which only the pruning's hook brings to `weight`


@change
def fewer_neurons(model, layer):
    mlp = layer.mlp
    for linear in (mlp.gate_proj, mlp.up_proj):
        linear.weight, linear.bias = nn.Parameter(linear.weight[:20]), nn.Parameter(linear.bias[:20])
    mlp.down_proj.weight = nn.Parameter(mlp.down_proj.weight[:, :20])


@change
def parametrization(model, layer):
    for module in (layer.mlp.up_proj, layer.post_attention_layernorm):
        parametrize.register_parametrization(module, "weight", nn.Tanh())


class Rounded(torch.Tensor):
    """A weight that, like a quantised one, has its own matrix product."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not F.linear:
            return super().__torch_function__(function, types, args, kwargs)
        return F.linear(args[0], args[1].as_subclass(torch.Tensor).round(decimals=1), args[2])


@change
def weight_of_another_class(model, layer):
    layer.mlp.up_proj.weight = nn.Parameter(layer.mlp.up_proj.weight.detach().as_subclass(Rounded), False)


@change
def other_modules_and_settings(model, layer):
    layer.mlp.act_fn = nn.ReLU()
    layer.input_layernorm.variance_epsilon = 0.5
    layer.self_attn.scaling = 1.0


@change
def forwards_of_instances(model, layer):
    for module in (layer.mlp.gate_proj, layer.input_layernorm):
        module.forward = doubled(module.forward)


@change
def forward_of_linear(model, layer):
    return replaced(nn.Linear, "forward")


@change
def forward_of_the_norms_class(model, layer):
    return replaced(modeling_llama.LlamaRMSNorm, "forward")


@change
def attention_function(model, layer):
    return replaced(modeling_llama, "eager_attention_forward", lambda own: lambda m, q, *a, **n: own(m, -q, *a, **n))


@change
def function_mode(model, layer):
    class Negating(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            return -F.silu(*args) if function is F.silu else function(*args, **kwargs or {})

    return Negating()


@change
def offloading(model, layer):
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))


@change
def other_dtypes(model, layer):
    layer.input_layernorm.half()
    layer.mlp.double().register_forward_pre_hook(lambda _module, args: args[0].double())
    layer.mlp.register_forward_hook(lambda _module, _args, result: result.float())


@change
def tensor_parallelism(model, layer):
    plan = {"gate_proj": parallel.ColwiseParallel(), "up_proj": parallel.ColwiseParallel()}
    parallel.parallelize_module(layer.mlp, one_rank(), plan | {"down_proj": parallel.RowwiseParallel()})
    parallel.parallelize_module(model.model.norm, one_rank(), parallel.SequenceParallel(use_local_output=True))


@change
def distributed_weights_with_no_hooks_of_their_own(model, layer):
    for linear in (layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj):
        for name, parameter in list(linear.named_parameters()):
            setattr(linear, name, nn.Parameter(distribute_tensor(parameter.detach(), one_rank())))
    styles = {"input_layouts": Replicate(), "desired_input_layouts": Replicate()}
    parallel.parallelize_module(layer.mlp, one_rank(), parallel.PrepareModuleInput(**styles))
    layer.mlp.register_forward_hook(lambda _module, _args, result: result.to_local())


@change
def sharding(model, layer):
    for module in (layer.mlp.up_proj, layer, model):
        fully_shard(module, mesh=one_rank())


def one_rank():
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return init_device_mesh("cpu", (1,))


@pytest.fixture(scope="module", autouse=True)
def no_process_group_is_left():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def logits_and_gradient(name, before=lambda model: model, after=lambda model: model):
    model = before(small())
    embedded = model.model.embed_tokens(batch("cpu")["input_ids"][:1]).detach().requires_grad_()
    result = CHANGES[name](model, model.model.layers[0])
    model = after(result if isinstance(result, nn.Module) else model)
    with result if hasattr(result, "__enter__") else contextlib.nullcontext():
        logits = model(inputs_embeds=embedded, attention_mask=batch("cpu")["attention_mask"][:1]).logits
        logits[:, 3:].square().mean().backward()
    return logits, embedded.grad


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_before_or_after(name):
    wanted = logits_and_gradient(name)
    assert_close(logits_and_gradient(name, before=patch), wanted)
    assert_close(logits_and_gradient(name, after=patch), wanted)


def test_a_layer_goes_back_to_its_kernels_when_it_is_plain_again():
    model = patch(small())
    with model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None), Watch() as hooked:
        model(**batch("cpu"))
    with Watch() as plain:
        model(**batch("cpu"))
    assert plain.seen - hooked.seen == {"linear": 3, "act_and_mul": 1}


@pytest.mark.parametrize(
    ("attention", "arguments"),
    [
        ("eager", {"output_attentions": True, "output_hidden_states": True}),
        ("eager", {"attention_mask": torch.arange(72).view(2, 1, 6, 6).sin()}),
        ("sdpa", {"attention_mask": torch.arange(72).view(2, 1, 6, 6).sin()}),
        ("sdpa", {"attention_mask": torch.arange(288).view(2, 4, 6, 6) % 5 > 0}),
        ("sdpa", {"attention_mask": None, "position_ids": torch.tensor([[0, 1, 0, 1, 2, 3]] * 2)}),
    ],
)
def test_masks_and_other_outputs(attention, arguments):
    arguments = batch("cpu") | arguments | {"use_cache": False}
    assert_close(dict(patch(small(attention))(**arguments)), dict(small(attention)(**arguments)))


@pytest.mark.parametrize("is_training", [False, True])
def test_the_gradients_of_gradients_and_dropout(is_training):
    def gradients(model):
        torch.manual_seed(2)
        loss = model.train(is_training)(**batch("cpu", padded=False)).logits.square().mean()
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), list(model.parameters()))

    assert_close(gradients(patch(small(attention_dropout=0.3))), gradients(small(attention_dropout=0.3)))


def test_gradients_under_autocast():
    def gradient(model):
        with torch.autocast("cpu", torch.float16):
            loss = model(**batch("cpu")).logits[:, 3:].float().square().mean()
        return torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight)

    with Watch() as watch:
        assert_close(gradient(patch(small())), gradient(small()), rtol=0.02, atol=1e-3)
    assert {"linear", "masked_attention"} <= watch.seen.keys()


@torch.no_grad()
def test_function_transforms():
    def tangent(model):
        embedded = model.model.embed_tokens(batch("cpu")["input_ids"])
        return torch.func.jvp(lambda x: model(inputs_embeds=x).logits, (embedded,), (embedded.cos(),))

    assert_close(tangent(patch(small())), tangent(small()))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_generate_batch(attention):
    def tokens(model):
        generation = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1, pad_token_id=0)
        batching = transformers.ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=16)
        results = model.generate_batch([[7, 8, 9], [3, 4]], generation, continuous_batching_config=batching)
        return [each.generated_tokens for each in results.values()]

    wanted = tokens(small(attention))
    assert list(map(len, wanted)) == [2, 2]
    assert tokens(patch(small(attention))) == wanted


def test_a_saved_model_is_the_unpatched_one(tmp_path):
    for name, model in (("own", small()), ("patched", patch(small()))):
        model.save_pretrained(tmp_path / name)
    own, patched = ({path.name: path.read_bytes() for path in each.iterdir()} for each in tmp_path.iterdir())
    assert own == patched
