"""What `flatten_parameters` asks of cuDNN. The RNNs themselves run on torch's own kernels."""

import torch


def _is_acceptable(tensor):
    cudnn = torch.backends.cudnn
    return cudnn.enabled and tensor.is_cuda and tensor.dtype in cudnn.CUDNN_TENSOR_DTYPES


def _flatten_weights(weights, *description):
    """One buffer, with the matrices first and then the biases. A layer without biases still has room for them."""
    has_biases = any(weight.dim() == 1 for weight in weights)
    room = 0 if has_biases else sum(len(weight) for weight in weights)
    buffer, start = weights[0].new_zeros(sum(weight.numel() for weight in weights) + room), 0
    # As in a kernel, no version is raised.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        for weight in sorted(weights, key=lambda weight: weight.dim() == 1):
            weight.set_(buffer[start : start + weight.numel()].view(weight.shape).copy_(weight))
            start += weight.numel()
    return buffer


def install():
    import torch.backends.cudnn.rnn

    torch.backends.cudnn.m.is_acceptable = _is_acceptable
    torch.backends.cudnn.rnn.m.get_cudnn_mode = str
    torch._use_cudnn_rnn_flatten_weight = lambda: True
    torch._cudnn_rnn_flatten_weight = _flatten_weights
