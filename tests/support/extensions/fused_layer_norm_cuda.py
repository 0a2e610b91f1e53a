"""Stands in for the forward kernels of apex's norms. They compute in fp32, and refuse the dtypes that apex's do."""

import torch

calls = 0


def _normalize(batch, shape, eps, *parameters, centered, mixes=False):
    global calls
    calls += 1
    if not mixes and any(each.dtype != batch.dtype for each in parameters):
        raise RuntimeError(f"expected scalar type {batch.dtype} but found {parameters[0].dtype}")
    dims, wide = list(range(-len(shape), 0)), batch.float()
    mean = wide.mean(dims, keepdim=True) * centered
    inverse = torch.rsqrt((wide - mean).square().mean(dims, keepdim=True) + eps)
    result = (wide - mean) * inverse
    for apply, parameter in zip((torch.mul, torch.add), parameters):
        result = apply(result, parameter.float())
    result = result.to((parameters[0] if mixes else batch).dtype)
    return (result, mean.flatten(), inverse.flatten()) if centered else (result, inverse.flatten())


def _kernel(**options):
    return lambda batch, shape, *rest: _normalize(batch, shape, rest[-1], *rest[:-1], **options)


forward = forward_affine = _kernel(centered=True)
rms_forward = rms_forward_affine = _kernel(centered=False)
forward_affine_mixed_dtypes = _kernel(centered=True, mixes=True)
rms_forward_affine_mixed_dtypes = _kernel(centered=False, mixes=True)
