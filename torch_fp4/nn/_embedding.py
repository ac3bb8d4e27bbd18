"""`Embedding`: a checkpoint's packed embedding, of which a call unpacks the rows it looks up."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, Parameter

from torch_fp4._quantized import Quantized
from torch_fp4.nn._linear import float_weight
from torch_fp4.nn._packed import PackedModule, check_features
from torch_fp4.nn._saved_form import restore_weight

# All that the `forward` of transformers' scaled embeddings names, in Gemma, BART and their kin.
_NAMES_IN_SCALING = {"super", "forward", "embed_scale", "to", "weight", "dtype"}


def is_plain_lookup(embedding: torch.nn.Embedding) -> bool:
    """Whether it only looks rows up, and perhaps multiplies them by a constant."""
    if embedding.max_norm is not None:
        return False
    forward = type(embedding).forward
    return forward is torch.nn.Embedding.forward or (
        type(embedding).__name__.endswith("ScaledWordEmbedding")
        and set(inspect.unwrap(forward).__code__.co_names) <= _NAMES_IN_SCALING
        and isinstance(_scale_of(embedding), int | float)
    )


def float_matrix(module: Module) -> Tensor:
    """The weight of a float embedding or linear layer, as a checkpoint packs it."""
    return module.weight if isinstance(module, torch.nn.Embedding) else float_weight(module)


def _scale_of(embedding: Module) -> Any:
    """Gemma's `embed_scale` is a buffer, which has no value while the model is empty."""
    return getattr(embedding, "scalar_embed_scale", getattr(embedding, "embed_scale", None))


class Embedding(PackedModule, torch.nn.Embedding):
    """Stands for a float embedding that `is_plain_lookup`. Its state is that of a `Linear`.

    `dtype` is that of the result, and follows `.to(dtype)`. A new module is on the meta device.
    """

    def __init__(self, original: torch.nn.Embedding, format: str) -> None:
        check_features("embedding_dim", original.embedding_dim, format)
        # The constructor of the base class would allocate a float weight.
        Module.__init__(self)
        for name in torch.nn.Embedding.__constants__:
            setattr(self, name, getattr(original, name))
        self.format = format
        self._float_type, self._scale = type(original), _scale_of(original)
        self._rounds_scale = isinstance(getattr(original, "embed_scale", None), Tensor)
        self._set_dtype(original.weight.dtype)
        self._allocate((self.num_embeddings, self.embedding_dim), (), False, "meta", None)

    def forward(self, input: Tensor) -> Tensor:
        codes, scale, global_scale, _ = self._tensors()
        codes, scale = (F.embedding(input, each.view(torch.uint8)) for each in (codes, scale))
        rows = Quantized(codes, scale, global_scale, self.format).dequantize(self.dtype)
        return rows if self.embed_scale is None else rows * self.embed_scale

    def expanded(self, dtype: torch.dtype) -> torch.nn.Embedding:
        """The float module that it stands for."""
        scale: dict[str, Any] = {} if self._scale is None else {"embed_scale": self._scale}
        # With no rows, as the constructor would draw them at random.
        module = self._float_type(0, 0, None, **scale).to(self.weight.device)
        for name in torch.nn.Embedding.__constants__:
            setattr(module, name, getattr(self, name))
        module.weight = Parameter(self._quantized().dequantize(dtype))
        # transformers hooks an embedding for gradient checkpointing, and keeps the handle.
        vars(module).update({name: each for name, each in vars(self).items() if "_hooks" in name})
        return module.train(self.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format!r}"

    def _set_dtype(self, dtype: torch.dtype) -> None:
        self.dtype, self.embed_scale = dtype, self._scale
        if self._rounds_scale:  # in bfloat16, Gemma multiplies by 55.5 for 55.43
            self.embed_scale = torch.tensor(self._scale, dtype=dtype, device="cpu").item()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._set_dtype(fn(torch.empty(0, dtype=self.dtype, device=self.weight.device)).dtype)
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        restore_weight(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _fit_global_scale(self, name: str, global_scale: Tensor) -> Tensor:
        return global_scale.reshape(()) if global_scale.numel() == 1 else global_scale
