"""Puts kdsl's kernels into a Hugging Face Transformers model.

Each layer that they serve gets a subclass of its class, whose forward runs kernels only while the layer is plain. The
config is never changed, so masks, caches and generation are prepared as for the unpatched model.
"""

import functools
import importlib
from typing import Any, TypeVar

from torch import nn

try:
    import transformers  # noqa: F401
except ImportError as failure:
    raise ImportError(f"{__name__} needs Transformers 5: pip install 'transformers>=5'") from failure

from kdsl.integrations.transformers.attention import Attention, DecoderLayer
from kdsl.integrations.transformers.dense import MLP, Norm
from kdsl.integrations.transformers.experts import Experts
from kdsl.integrations.transformers.families import FAMILIES, MODEL_TYPES
from kdsl.integrations.transformers.layer import Layer, subclass
from kdsl.integrations.transformers.loss import CausalLM
from kdsl.integrations.transformers.recurrences import Recurrent

__all__ = ["patch"]

_Model = TypeVar("_Model", bound=nn.Module)

# By what follows the family's prefix in the name of Transformers' class.
_LAYERS: dict[str, type[Layer]] = {
    "RMSNorm": Norm,
    "MLP": MLP,
    "Attention": Attention,
    "DecoderLayer": DecoderLayer,
    "Experts": Experts,
    "GatedDeltaNet": Recurrent,
    "Mixer": Recurrent,
    "ForCausalLM": CausalLM,
}
_CLASSES = {family.prefix + suffix: (family, layer) for family in FAMILIES for suffix, layer in _LAYERS.items()}


def patch(model: _Model, precompile: int = 8192, fused_loss: bool = False) -> _Model:
    """Changes the model in place and returns it. Its config, parameters and state dict stay as they are.

    Its first call on a GPU compiles for every count of tokens up to `precompile`. With 0, each compiles what it needs.
    With `fused_loss`, a training step that is given labels works out the loss without the logits, and returns none.
    """
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if kind not in MODEL_TYPES:
        raise NotImplementedError(f"kdsl cannot patch a '{kind}' model, only {', '.join(MODEL_TYPES)}")
    for module in model.modules():
        layer = _layer_for(type(module))
        if layer is not None and (fused_loss or layer is not CausalLM):
            module.__class__ = _patched(type(module))  # type: ignore[arg-type]
        if isinstance(module, Layer):
            module.kdsl_lengths = range(1, precompile + 1)
    return model


def _layer_for(kind: type) -> type[Layer] | None:
    if kind.__name__ not in _CLASSES:
        return None
    family, layer = _CLASSES[kind.__name__]
    return layer if kind.__module__ == family.module and layer.serves(family) else None


@functools.cache
def _patched(stock: type) -> type:
    family, layer = _CLASSES[stock.__name__]
    return subclass(layer, stock, family, importlib.import_module(family.module), __name__)


def __getattr__(name: str) -> Any:
    """pickle looks here for the subclasses."""
    if name not in _CLASSES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return _patched(getattr(importlib.import_module(_CLASSES[name][0].module), name))
