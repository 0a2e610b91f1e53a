"""apex's layer norms, on torch's ops.

Hugging Face's T5 and BERT swap their own norms for these wherever they import, so the results are theirs bit
for bit, but for the rounding of torch's RMS kernel on a GPU. `memory_efficient` changes only what apex keeps for
backward, and is accepted without effect.
"""

# This module does not postpone its annotations, because TorchScript reads them.
import numbers
from typing import TYPE_CHECKING, Any, List, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.base.compat import NARROW, TORCH, is_capturing

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: List[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    if input.dtype == weight.dtype:
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    dtype = torch.promote_types(input.dtype, weight.dtype)
    return F.layer_norm(input.to(dtype), normalized_shape, weight.to(dtype), bias.to(dtype), eps)


def fused_layer_norm(
    input: Tensor, normalized_shape: List[int], eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return F.layer_norm(input, normalized_shape, None, None, eps)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: List[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return fused_layer_norm_affine(input, weight, bias, normalized_shape, eps).to(weight.dtype)


def manual_rms_norm(input: Tensor, normalized_shape: List[int], weight: Optional[Tensor], eps: float) -> Tensor:
    count = len(normalized_shape)
    if list(input.shape[-count:]) != list(normalized_shape):
        raise RuntimeError(f"The input's last dimensions must be {list(normalized_shape)}, but it is {input.shape}.")
    wide = input if input.dtype == torch.float64 else input.float()
    mean_square = wide.pow(2).mean([-1 - dim for dim in range(count)], keepdim=True)
    normalized = input * torch.rsqrt(mean_square + eps)
    if weight is None:
        return normalized.to(input.dtype)
    return weight * (normalized.to(weight.dtype) if weight.element_size() == 2 else normalized)


def _rms_norm(input: Tensor, normalized_shape: List[int], weight: Optional[Tensor], eps: float) -> Tensor:
    # TorchScript compiles only the branch that it takes here.
    if not torch.jit.is_scripting():
        if _suits_kernel(input, normalized_shape, weight):
            return _with_kernel(input, normalized_shape, weight, eps)
    return manual_rms_norm(input, normalized_shape, weight, eps)


def _suits_kernel(input: Tensor, normalized_shape: List[int], weight: Optional[Tensor]) -> bool:
    """torch has a kernel from 2.9 on, for a GPU. A compiler fuses the plain ops itself, and any exporter knows them."""
    if TORCH < (2, 9) or is_capturing() or not (input.is_cuda and input.is_floating_point()):
        return False
    shape = tuple(normalized_shape)
    return input.shape[-len(shape) :] == shape and (weight is None or weight.shape == shape)


def _with_kernel(input: Tensor, normalized_shape: List[int], weight: Optional[Tensor], eps: float) -> Tensor:
    """The kernel takes one dtype, and computes in fp32 at least. The result has the dtype of `manual_rms_norm`'s."""
    if weight is None:
        return F.rms_norm(input, normalized_shape, None, eps).to(input.dtype)
    dtype = torch.promote_types(input.dtype, weight.dtype)
    result = F.rms_norm(input.to(dtype), normalized_shape, weight.to(dtype), eps)
    return result.to(weight.dtype) if weight.dtype in NARROW else result


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: List[int], eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _rms_norm(input, normalized_shape, weight, eps)


def fused_rms_norm(
    input: Tensor, normalized_shape: List[int], eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _rms_norm(input, normalized_shape, None, eps)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: List[int], eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _rms_norm(input, normalized_shape, weight, eps).to(weight.dtype)


# Scripts call apex's autograd functions as `Function.apply(...)`. Autograd needs no help with these.
class FusedLayerNormAffineFunction:
    apply = staticmethod(fused_layer_norm_affine)


class FusedLayerNormFunction:
    apply = staticmethod(fused_layer_norm)


class FusedRMSNormAffineFunction:
    apply = staticmethod(fused_rms_norm_affine)


class FusedRMSNormFunction:
    apply = staticmethod(fused_rms_norm)


class _Norm(nn.Module):
    _parameter_names: Any = ("weight",)
    if TYPE_CHECKING:
        weight: Any
        bias: Any

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__()
        single = isinstance(normalized_shape, numbers.Integral)
        self.normalized_shape: Any = torch.Size([normalized_shape] if single else normalized_shape)
        self.eps, self.elementwise_affine, self.memory_efficient = eps, elementwise_affine, memory_efficient
        for name in self._parameter_names:
            self.register_parameter(
                name, nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, param in self.named_parameters(recurse=False):
            if name in self._parameter_names:
                nn.init.constant_(param, 1.0 if name == "weight" else 0.0)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_Norm):
    _parameter_names = ("weight", "bias")

    def forward(self, input: Tensor) -> Tensor:
        if self.weight is None:
            return fused_layer_norm(input, self.normalized_shape, self.eps)
        return fused_layer_norm_affine(input, self.weight, self.bias, self.normalized_shape, self.eps)


class FusedRMSNorm(_Norm):
    def forward(self, input: Tensor) -> Tensor:
        return _rms_norm(input, self.normalized_shape, self.weight, self.eps)


class _MixedNorm(_Norm):
    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: object
    ) -> None:
        if not kwargs.pop("elementwise_affine", True):
            raise RuntimeError("A mixed norm takes its dtype from its weight, so elementwise_affine must be True.")
        if kwargs:
            raise TypeError(f"Unexpected arguments: {', '.join(kwargs)}.")
        super().__init__(normalized_shape, eps, True, memory_efficient)


class MixedFusedLayerNorm(_MixedNorm, FusedLayerNorm):
    """Its output has the dtype of its weight."""

    def forward(self, input: Tensor) -> Tensor:
        return mixed_dtype_fused_layer_norm_affine(input, self.weight, self.bias, self.normalized_shape, self.eps)


class MixedFusedRMSNorm(_MixedNorm, FusedRMSNorm):
    """Its output has the dtype of its weight."""

    def forward(self, input: Tensor) -> Tensor:
        return mixed_dtype_fused_rms_norm_affine(input, self.weight, self.normalized_shape, self.eps)
