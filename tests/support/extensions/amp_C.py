"""Stands in for apex's multi-tensor kernels. Like those of 22.03, they refuse bf16. The optimizers' only count."""

import torch

calls = []


def _refuse_bfloat16(name, lists):
    calls.append(name)
    if any(tensor.dtype is torch.bfloat16 for tensors in lists for tensor in tensors):
        raise RuntimeError(f"{name} not implemented for 'BFloat16'")


def multi_tensor_scale(chunk_size, flag, lists, scale):
    _refuse_bfloat16("multi_tensor_scale", lists)
    for source, target in zip(*lists):
        target.copy_(source * scale)


def __getattr__(name):
    if not name.startswith("multi_tensor_"):
        raise AttributeError(name)

    def kernel(chunk_size, flag, lists, *options):
        _refuse_bfloat16(name, lists)
        return flag.new_ones(1, dtype=torch.float32), None

    return kernel
