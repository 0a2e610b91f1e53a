"""The five kernels below torch's SyncBatchNorm, which refuse the same dtypes as CUDA's."""

import torch

from .kernels import library


def _expect(name, tensor, *dtypes):
    if tensor is not None and tensor.dtype not in dtypes:
        raise RuntimeError(f"Expected {name} to have type {dtypes[0]} but got {tensor.dtype}")


def _wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _others(batch):
    """Every dimension but that of the channels."""
    return [0, *range(2, batch.dim())]


def _spread(batch, *vectors):
    """Shapes one value for each channel so that it broadcasts over the batch."""
    return [vector.view(-1, *[1] * (batch.dim() - 2)) for vector in vectors]


def batch_norm_stats(batch, eps):
    variance, mean = torch.var_mean(_wide(batch), _others(batch), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(batch, means, invstds, running_mean, running_var, momentum, eps, counts):
    _expect("counts", counts, (batch if running_mean is None else running_mean).dtype)
    counts = _wide(counts)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * counts).sum(0) / total
    if running_mean is not None:
        running_mean.copy_(_wide(running_mean).lerp(mean, momentum))
        running_var.copy_(_wide(running_var).lerp(variance * total / (total - 1), momentum))
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(batch, weight, bias, mean, invstd, eps):
    _expect("weight", weight, mean.dtype, batch.dtype)
    gain = invstd if weight is None else invstd * weight
    mean, gain, bias = _spread(batch, mean, gain, torch.zeros_like(mean) if bias is None else bias)
    return ((batch - mean) * gain + bias).to(batch.dtype)


def batch_norm_backward_reduce(grad, batch, mean, invstd, weight, *wanted):
    _expect("grad_weight", weight, mean.dtype, batch.dtype)
    total, centered = _wide(grad).sum(_others(batch)), (grad * (batch - _spread(batch, mean)[0])).sum(_others(batch))
    dtype = (mean if weight is None else weight).dtype
    return total, centered, (centered * invstd).to(dtype), total.to(dtype, copy=True)


def batch_norm_backward_elemt(grad, batch, mean, invstd, weight, total, centered, counts):
    _expect("weight", weight, mean.dtype)
    gain, count = invstd if weight is None else invstd * weight, counts.sum()
    mean, gain, shift, slope = _spread(batch, mean, gain, total / count, centered / count * invstd**2)
    return ((grad - shift - (batch - mean) * slope) * gain).to(batch.dtype)


def install():
    for name, kernel in globals().items():
        if name.startswith("batch_norm_"):
            library.impl(name, kernel, "CUDA")
