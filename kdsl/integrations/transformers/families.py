"""The families of models that `patch` takes, and how their layers differ from Llama's."""

from typing import NamedTuple


class Family(NamedTuple):
    folder: str  # in `transformers.models`, and the `model_type` of its configuration
    prefix: str  # of its classes' names
    has_text_type: bool = False  # its language model alone has a `model_type` of its own
    adds_one: bool = False  # to a norm's weight
    rotates_halves: bool = True  # RoPE takes the whole head, with a cosine for each feature
    has_sinks: bool = False
    has_dense_mlp: bool = True  # its class `MLP` is one, and no MoE layer

    @property
    def module(self) -> str:
        return f"transformers.models.{self.folder}.modeling_{self.folder}"


FAMILIES = (
    Family("llama", "Llama"),
    Family("mistral", "Mistral"),
    Family("mixtral", "Mixtral"),
    Family("qwen2", "Qwen2"),
    Family("qwen3", "Qwen3"),
    Family("qwen3_moe", "Qwen3Moe"),
    Family("gemma", "Gemma", adds_one=True),
    Family("gemma2", "Gemma2", adds_one=True),
    Family("gemma3", "Gemma3", has_text_type=True, adds_one=True),
    Family("gpt_oss", "GptOss", rotates_halves=False, has_sinks=True, has_dense_mlp=False),
    Family("qwen3_next", "Qwen3Next", adds_one=True, rotates_halves=False),
    Family("qwen3_5", "Qwen3_5", has_text_type=True, adds_one=True, rotates_halves=False),
    Family("qwen3_5_moe", "Qwen3_5Moe", has_text_type=True, adds_one=True, rotates_halves=False),
    Family("mamba2", "Mamba2"),
)
MODEL_TYPES = tuple(each.folder + suffix for each in FAMILIES for suffix in ("", "_text")[: 1 + each.has_text_type])
