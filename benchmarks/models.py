"""Shapes of the stock kernels, drawn at random from real models. The cost model is never fitted to these."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.cost.subjects import Subject
from kdsl.semantics.kernel import Value

_PAGE, _LATENT_PAGE = 16, 64  # tokens, as in the stock workloads
_CHOICES, _RECURRENT_LENGTH = 8, 4096  # likewise
_MOST_LOGITS = 2**29


@dataclass(frozen=True)
class _Model:
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int


_MODELS = {
    "Llama-3.2-1B": _Model(2048, 8192, 32, 8, 64, 128256),
    "Llama-3.2-3B": _Model(3072, 8192, 24, 8, 128, 128256),
    "Llama-3.1-70B": _Model(8192, 28672, 64, 8, 128, 128256),
    "Qwen2.5-0.5B": _Model(896, 4864, 14, 2, 64, 151936),
    "Qwen2.5-1.5B": _Model(1536, 8960, 12, 2, 128, 151936),
    "Qwen2.5-7B": _Model(3584, 18944, 28, 4, 128, 152064),
    "Qwen3-4B": _Model(2560, 9728, 32, 8, 128, 151936),
    "Qwen3-14B": _Model(5120, 17408, 40, 8, 128, 151936),
    "Gemma-2-9B": _Model(3584, 14336, 16, 8, 256, 256000),
    "Gemma-3-4B": _Model(2560, 10240, 8, 4, 256, 262208),
    "Gemma-3-27B": _Model(5376, 21504, 32, 16, 128, 262208),
    "Phi-2": _Model(2560, 10240, 32, 32, 80, 51200),
    "Phi-3-mini": _Model(3072, 8192, 32, 32, 96, 32064),
    "Phi-4": _Model(5120, 17920, 40, 10, 128, 100352),
    "Mistral-Small-24B": _Model(5120, 32768, 32, 8, 128, 131072),
    "OLMo-2-7B": _Model(4096, 11008, 32, 32, 128, 100352),
    "GPT-2-large": _Model(1280, 5120, 20, 20, 64, 50257),
}
# Experts, those that a token goes to, the hidden size and an expert's width.
_MOE_MODELS = {
    "OLMoE": (64, 8, 2048, 1024),
    "DeepSeek-V2-Lite": (64, 6, 2048, 1408),
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "Phi-3.5-MoE": (16, 2, 4096, 6400),
    "GLM-4.5-Air": (128, 8, 4096, 1408),
}

Values = dict[str, Value]


class _Draw:
    """One model, and sizes that depend on its traffic. The methods give parts of a workload's values."""

    def __init__(self, seed: str) -> None:
        self.rng = random.Random(seed)
        self.model = self.rng.choice(list(_MODELS.values()))

    def count(self, low: int, high: int) -> int:
        """Each doubling is as likely as the next."""
        return round(math.exp(self.rng.uniform(math.log(low), math.log(high))))

    def served(self) -> int:
        return self.count(1, 8192)

    def trained(self) -> int:
        return self.count(1024, 16384)

    def length(self) -> int:
        return self.count(256, 8192)

    def projection(self, tokens: int) -> Values:
        m = self.model
        packed, attended = (m.heads + 2 * m.kv_heads) * m.head_size, m.heads * m.head_size
        n, k = self.rng.choice([(packed, m.hidden), (m.hidden, attended), (2 * m.mlp, m.hidden), (m.hidden, m.mlp)])
        return {"M": tokens, "N": n, "K": k}

    def logits(self, tokens: int, width: str) -> Values:
        return {"M": min(tokens, _MOST_LOGITS // self.model.vocabulary), width: self.model.vocabulary}

    def heads(self) -> Values:
        m = self.model
        return {"G": m.kv_heads, "R": m.heads // m.kv_heads, "D": m.head_size, "E": m.head_size}

    def prompts(self, *names: str) -> Values:
        return self.heads() | {"B": self.count(1, 4)} | dict.fromkeys(names, self.length())

    def packed(self, batch: int, tokens: int) -> Values:
        return self.heads() | {"B": batch, "N": tokens, "L": tokens}

    def pages(self, page: int) -> Values:
        batch, width = self.count(1, 64), self.length() // page
        return {"B": batch, "W": width, "P": batch * width}

    def decode(self) -> Values:
        pages = self.pages(_PAGE)
        return self.heads() | pages | {"N": pages["B"]}


def _scores(d: _Draw) -> Values:
    length = d.count(128, 2048)
    return {"M": d.model.heads * length, "N": length}


def _batched_scores(d: _Draw) -> Values:
    length = d.count(128, 2048)
    return {"B": d.model.heads, "M": length, "N": length // 8 * 8, "K": d.model.head_size}


def _experts(d: _Draw) -> Values:
    (experts, active, hidden, width), tokens = d.rng.choice(list(_MOE_MODELS.values())), d.served()
    n, k = d.rng.choice([(2 * width, hidden), (hidden, width)])
    return {"E": experts, "M": tokens, "P": active * tokens, "N": n, "K": k}


def _kv_write(d: _Draw) -> Values:
    tokens, size = d.served(), d.model.head_size
    return {"N": tokens, "P": tokens // _PAGE + 64, "G": d.model.kv_heads, "D": size, "E": size}


def _mixed_lengths(d: _Draw) -> Values:
    """Each five of the workload's sequences come to 2.2 times the longest."""
    fives, longest = d.count(1, 3), d.count(256, 4096)
    return d.packed(5 * fives, 22 * fives * longest // 10) | {"length": longest}


def _equal_lengths(d: _Draw) -> Values:
    batch = d.count(1, 8)
    return d.packed(batch, batch * 2048)


def _loss(d: _Draw) -> Values:
    return {"M": d.trained(), "K": d.model.hidden, "V": d.model.vocabulary}


def _routed(d: _Draw) -> Values:
    """A layer's experts, with as many pairs for each token as the workloads have."""
    (experts, _, hidden, width), tokens = d.rng.choice(list(_MOE_MODELS.values())), d.served()
    return {"E": experts, "M": tokens, "P": _CHOICES * tokens, "N": width, "K": hidden}


def _sequences(d: _Draw, length: int) -> Values:
    batch = d.count(1, 8)
    return {"B": batch, "N": batch * length}


def _without(values: Values, *names: str) -> Values:
    return {name: value for name, value in values.items() if name not in names}


# The workload that gives the tensors' contents and the other values, by the start of its label, and what is drawn.
KERNELS: dict[str, tuple[str, Callable[[_Draw], Values]]] = {
    "attention": ("llama3_8b_prompt", lambda d: d.prompts("I", "J")),
    "varlen_attention": ("llama3_8b_mixed", _mixed_lengths),
    "general_varlen_attention": ("", _equal_lengths),
    "fp8_attention": ("", lambda d: d.prompts("I", "J")),
    "sigmoid_attention": ("", lambda d: d.prompts("I", "J")),
    "document_attention": ("", lambda d: d.prompts("N")),
    "masked_attention": ("", lambda d: d.prompts("I", "J")),
    "paged_attention": ("llama3_8b_decode", _Draw.decode),
    "general_paged_attention": ("", _Draw.decode),
    "latent_decode": ("", lambda d: d.pages(_LATENT_PAGE) | {"H": d.rng.choice((16, 32, 64, 128))}),
    "linear": ("", lambda d: d.projection(d.served())),
    "linear_input_gradient": ("", lambda d: d.projection(d.trained())),
    "linear_weight_gradient": ("", lambda d: d.projection(d.trained())),
    "batched_product": ("", _batched_scores),
    "gated_linear": ("", lambda d: {"M": d.served(), "N": d.model.mlp, "K": d.model.hidden}),
    "scaled_linear": ("", lambda d: d.projection(d.served()) | {"fast": d.rng.random() < 0.5}),
    # Its peer takes rows in fours.
    "block_scaled_linear": ("", lambda d: d.projection(4 * d.count(1, 2048))),
    "int4_linear": ("", lambda d: d.projection(d.served())),
    "expert_linear": ("", _experts),
    "rms_norm": ("", lambda d: {"M": d.served(), "N": d.model.hidden}),
    "rms_norm_backward": ("", lambda d: {"M": d.trained(), "N": d.model.hidden}),
    "add_rms_norm": ("", lambda d: {"M": d.served(), "N": d.model.hidden}),
    "layer_norm": ("", lambda d: {"M": d.served(), "N": d.model.hidden}),
    "layer_norm_backward": ("", lambda d: {"M": d.trained(), "N": d.model.hidden}),
    "act_and_mul": ("", lambda d: {"M": d.served(), "N": d.model.mlp}),
    "act_and_mul_backward": ("", lambda d: {"M": d.trained(), "N": d.model.mlp}),
    "softmax": ("", lambda d: d.logits(d.count(1, 512), "N")),
    "softmax_backward": ("", _scores),
    "cross_entropy": ("", lambda d: d.logits(d.trained(), "V")),
    "cross_entropy_backward": ("", lambda d: d.logits(d.trained(), "V")),
    "group_quant": ("", lambda d: {"M": d.served(), "N": d.rng.choice((d.model.hidden, d.model.mlp))}),
    "rope": ("", lambda d: {"N": d.served(), "H": d.model.heads, "D": d.model.head_size, "R": d.model.head_size // 2}),
    "kv_write": ("", _kv_write),
    "dropout": ("", lambda d: {"M": d.trained(), "N": d.model.hidden}),
    "dropout_attention": ("", lambda d: d.prompts("I", "J")),
    "varlen_dropout_attention": ("", _equal_lengths),
    "sink_attention": ("", lambda d: d.prompts("I", "J")),
    "glu": ("", lambda d: {"M": d.trained(), "N": d.model.mlp}),
    "rotary": ("", lambda d: {"B": d.count(1, 4), "L": d.length(), "H": d.model.heads, "R": d.model.head_size // 2}),
    "linear_cross_entropy": ("", _loss),
    "linear_distillation": ("", _loss),
    "rescale": ("", lambda d: {"M": d.trained(), "N": d.model.hidden}),
    "gated_experts": ("", _routed),
    "grouped_linear": ("", lambda d: _without(_routed(d), "M")),
    "combine_experts": ("", lambda d: _without(_routed(d), "E", "K")),
    **dict.fromkeys(("gathered_gated", "gathered_combine"), ("", lambda d: {"M": d.count(1, 2)})),
    **dict.fromkeys(("softmax_routing", "sigmoid_routing", "grouped_routing"), ("", lambda d: {"M": d.served()})),
    "sort_by_expert": ("", lambda d: {"P": _CHOICES * d.served()}),
    "sample": ("", lambda d: {"B": d.count(1, 256), "V": d.model.vocabulary}),
    "cumsum": ("", lambda d: d.logits(d.count(1, 512), "N")),
    "varlen_cumsum": ("", lambda d: _sequences(d, _RECURRENT_LENGTH) | {"D": d.model.hidden}),
    "selective_scan": ("", lambda d: _sequences(d, 2048) | {"D": 2 * d.model.hidden}),
    **dict.fromkeys(
        ("state_space_dual", "gated_linear_attention", "gated_delta_rule", "kimi_delta_attention"),
        ("prefill B=8", lambda d: _sequences(d, _RECURRENT_LENGTH)),
    ),
}


def drawn(kernel: str, number: int) -> Subject:
    """The same kernel and number always give the same shape."""
    workload, values = KERNELS[kernel]
    return Subject(kernel, values(_Draw(f"{kernel} {number}")), workload)
