import copy
import inspect
import pickle
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kdsl
from kdsl import kernels

transformers = pytest.importorskip("transformers")

from kdsl.integrations.transformers import patch  # noqa: E402

SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
DELTA_NET |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 12}
FAMILIES = {
    "llama": {"mlp_bias": True},
    "qwen2": {"use_sliding_window": True, **SLIDING},
    "qwen3": {},
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8, **SLIDING},
    "gemma3_text": SLIDING,
    "mistral": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0, **SLIDING},
    "qwen3_next": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 24},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 24},
    "mamba2": {"num_hidden_layers": 1, "num_heads": 4, "head_dim": 20, "n_groups": 2, "state_size": 8, "chunk_size": 4},
}


def tiny(family, attention="eager", **changes):
    """With no parameter at its usual start, where a norm's weight or a bias would change nothing."""
    sizes = {"vocab_size": 50, "hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | FAMILIES[family] | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2 if parameter.dim() == 2 else 0.5)
    return model


def generate(model, tokens, count, **options):
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    result = model.generate(**tokens, max_new_tokens=count, **options)
    return result.sequences, torch.stack(result.logits)


def batch(device, padded=True):
    ids = torch.tensor([[0, 0, 0, 7, 8, 9], [3, 4, 5, 6, 7, 8]][not padded :], device=device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@pytest.mark.parametrize(
    "family", [*list(FAMILIES)[:6], *(pytest.param(each, marks=pytest.mark.sampled(3)) for each in list(FAMILIES)[6:])]
)
def test_a_padded_batch_generates_the_same(family, device):
    model = tiny(family).to(device)
    wanted = generate(model, batch(device), 2)
    torch.testing.assert_close(generate(patch(model, precompile=0), batch(device), 2), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "kernel"),
    [("qwen3_5_text", "gated_delta_rule"), ("mamba2", "state_space_dual"), ("qwen3_moe", "gated_experts")],
)
def test_prefill_and_decode_both_run_on_kernels_and_only_in_the_patched_model(family, kernel):
    layers = {"num_hidden_layers": 1} if family == "qwen3_moe" else {}
    patched, own = patch(tiny(family, **layers)), tiny(family, **layers)
    with Watch() as watch:
        wanted = generate(own, batch("cpu", padded=False), 2)
        assert not watch.seen
        torch.testing.assert_close(generate(patched, batch("cpu", padded=False), 2), wanted, rtol=1e-4, atol=1e-4)
    assert watch.seen[kernel] + watch.seen["gathered_gated"] == 2  # a lone token needs no sort by expert


@pytest.mark.parametrize(
    ("dtype", "cache", "tolerance"), [(torch.float16, "static", 0.02), (torch.float32, "dynamic", 1e-4)]
)
def test_a_batch_with_no_padding(dtype, cache, tolerance, device):
    model, tokens = tiny("llama", "sdpa").to(device, dtype), batch(device, padded=False)
    wanted = generate(model, tokens, 2, cache_implementation=cache)
    got = generate(patch(model, precompile=8), tokens, 2, cache_implementation=cache)
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)


class Watch(TorchDispatchMode):
    """Counts the calls of each kernel."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        self.seen.update([op.overloadpacket.__name__] if op.namespace == "kdsl" else [])
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_kernels_run_and_only_in_the_patched_model(attention):
    model = tiny("llama", attention, num_hidden_layers=1)
    twin = type(model)(model.config).eval()
    twin.load_state_dict(model.state_dict())
    patched = pickle.loads(pickle.dumps(copy.deepcopy(patch(patch(twin)))))
    torch.testing.assert_close(patched.state_dict(), model.state_dict())
    for own, other in zip(model.modules(), patched.modules(), strict=True):
        assert inspect.signature(own.forward) == inspect.signature(other.forward)
    assert twin.config is model.config
    assert model.config._attn_implementation == attention
    with Watch() as watch:
        wanted = model(**batch("cpu")).logits
        assert not watch.seen
        torch.testing.assert_close(patched(**batch("cpu")).logits, wanted, rtol=1e-4, atol=1e-4)
    assert watch.seen == {"rms_norm": 3, "linear": 3, "act_and_mul": 1, "masked_attention": 1}


@torch.no_grad()
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_patched_model_compiles_whole_and_runs_under_autocast(attention):
    def backend(graph, inputs):
        code.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model, tokens, code = tiny("qwen3", attention, num_hidden_layers=1), batch("cpu") | {"use_cache": False}, []
    wanted = model(**tokens).logits[:, 3:]
    got = torch.compile(patch(model), backend=backend, fullgraph=True)(**tokens).logits
    assert all(name in code[0] for name in ("rms_norm", "act_and_mul", "masked_attention"))
    torch.testing.assert_close(got[:, 3:], wanted, rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(model(**tokens).logits[:, 3:].float(), wanted, rtol=0.02, atol=0.02)


@torch.no_grad()
def test_multimodal_gemma_3():
    text = tiny("gemma3_text", num_hidden_layers=1, layer_types=["sliding_attention"]).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=49
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    ids = torch.tensor([[3, 49, 49, 49, 49, 5, 6]])  # an image's tokens all see one another
    inputs = {"input_ids": ids, "token_type_ids": (ids == 49).long(), "pixel_values": torch.randn(1, 3, 8, 8)}
    wanted = model(**inputs).logits
    with Watch() as watch:
        torch.testing.assert_close(patch(model)(**inputs).logits, wanted, rtol=1e-4, atol=1e-4)
    assert {"rms_norm", "act_and_mul", "masked_attention"} <= watch.seen.keys()


@torch.no_grad()
def test_any_model_s_experts_can_be_asked_for_by_name():
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 20, "num_hidden_layers": 1, "eos_token_id": 2}
    config = transformers.OlmoeConfig(**sizes, num_attention_heads=2, num_experts=4, num_experts_per_tok=2)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for parameter in model.model.layers[0].mlp.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    wanted = model(**batch("cpu")).logits
    model.set_experts_implementation("kdsl")
    with Watch() as watch:
        torch.testing.assert_close(model(**batch("cpu")).logits, wanted, rtol=1e-4, atol=1e-4)
    assert watch.seen == dict.fromkeys(["sort_by_expert", "gated_experts", "grouped_linear", "combine_experts"], 1)


def test_another_family_is_refused():
    with pytest.raises(NotImplementedError, match="cannot patch a 'Linear' model, only llama"):
        patch(torch.nn.Linear(2, 2))


def test_a_real_model_gives_the_same_greedy_tokens(device, request):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    except OSError as failure:
        pytest.skip(f"cannot download {name}: {failure}")
    tokens = tokenizer(["One, two,", "Paris is"], padding=True, return_tensors="pt").to(device)
    count = 2 if device == "cpu" else 32
    if device == "cpu":  # even with large tiles, the interpreter takes a second for each layer of each step
        model.config.num_hidden_layers, model.model.layers = 4, model.model.layers[:4]
        kdsl.pin(kernels.linear, {"variant": "product", "tile.n": 256, "tile.k": 256, "stages": 1, "warps": 8})
        request.addfinalizer(lambda: kdsl.pin(kernels.linear, None))
    wanted = generate(model, tokens, count)
    torch.testing.assert_close(generate(patch(model, precompile=0), tokens, count), wanted, rtol=1e-3, atol=1e-3)
