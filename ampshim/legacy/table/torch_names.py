"""The names that torch has removed."""

from __future__ import annotations

from ..entries import Change, Custom, Entry, Restore, Supply, Wrap
from ..signs import Call, Method, Name, Pattern

_ALGEBRA, _FOURIER = ".for_torch.ops.linear_algebra", ".for_torch.ops.fourier"
_INTERNALS, _SIX, _OPTIMIZING = ".for_torch.internals", ".for_torch.six", ".for_torch.optimizing"
_DATA, _SCHEDULERS, _STORED = "torch.utils.data", "torch.optim.lr_scheduler", ".for_torch.stored_schedulers"
_OLDEST_ALGEBRA = "gesv gels=lstsq potrf potri potrs trtrs btrifact btrifact_with_info btrisolve"


def _ops(names: str, source: str, stubs: bool = False) -> tuple[Change, ...]:
    """Functions of torch's that were methods of a tensor too."""
    return Restore("torch", names, source, stubs), Restore("torch:Tensor", names, source, stubs)


def _removed(*names: str) -> tuple[str, ...]:
    return (rf"is now removed\.[\s\S]*torch\.(?:linalg\.)?(?:{'|'.join(names)})\b",)


ROWS = (
    Entry(
        "torch._six",
        "torch 1.9",
        "`torch._six`, and its names in the modules that imported them",
        (
            Supply("torch._six"),
            Restore(
                "torch._six",
                "PY2 PY3 PY37 inf nan string_classes int_classes container_abcs StringIO FileNotFoundError builtins "
                "queue collections io math imap exec_ with_metaclass raise_from get_function_from_type "
                "istuple",
                _SIX,
            ),
            Restore(f"{_DATA}._utils.collate", "string_classes int_classes container_abcs", _SIX),
            Restore(f"{_DATA}.dataloader", "string_classes int_classes container_abcs", _SIX),
            Restore("torch.nn.modules.utils", "container_abcs", _SIX),
            Restore("torch.nn.utils.clip_grad", "inf", _SIX),
        ),
    ),
    Entry(
        "fft-functions",
        "torch 1.8",
        "`torch.fft(...)`, `ifft`, `rfft` and `irfft`, on real pairs",
        (
            Custom("torch.fft", f"{_FOURIER}:make_callable"),
            Restore("torch:Tensor", "fft", _FOURIER),
            *_ops("ifft rfft irfft", _FOURIER),
        ),
        (Call("torch.fft"),),
        (r"'module' object is not callable",),
        raised_at=r"\bfft\(",
        advice="16-bit input is transformed in fp32. A spectrum that no real signal has may give other values in "
        "`irfft`.",
    ),
    Entry(
        "lapack-names",
        "torch 1.2",
        "`gesv`, `gels`, `potrf`, `potri`, `potrs`, `trtrs`, `btrifact`, `btrisolve` and `btriunpack`",
        (*_ops(_OLDEST_ALGEBRA, _ALGEBRA), Restore("torch", "btriunpack", _ALGEBRA)),
        tuple(Method(word.partition("=")[0]) for word in _OLDEST_ALGEBRA.split()),
    ),
    Entry(
        "eig-solve-lstsq",
        "torch 1.13",
        "`torch.eig`, `solve`, `lstsq` and `matrix_rank`",
        (*_ops("eig solve lstsq", _ALGEBRA, True), Restore("torch", "matrix_rank", _ALGEBRA, True)),
        errors=_removed("eig", "solve", "lstsq", "matrix_rank"),
        advice="An eigenvector's sign is arbitrary, and may differ.",
    ),
    Entry(
        "symeig",
        "torch 2.0",
        "`torch.symeig`",
        _ops("symeig", _ALGEBRA, True),
        (Method("symeig"),),
        (r"symeig\(\) got an unexpected keyword", *_removed("eigh")),
    ),
    Entry(
        "qr-cholesky",
        "torch 2.14",
        "`torch.qr` and `torch.cholesky`",
        _ops("qr cholesky", _ALGEBRA, True),
        errors=_removed("qr", "cholesky"),
    ),
    Entry(
        "torchscript",
        "torch 2.16",
        "`torch.jit.script`, `script_method`, `trace`, `save`, `load`, `freeze` and `fork`, with their kin",
        (
            Restore("torch.jit", "script script_method interface", "torch.jit._script"),
            Restore("torch.jit", "trace trace_module", "torch.jit._trace"),
            Restore("torch.jit", "save load", "torch.jit._serialization"),
            Restore("torch.jit", "freeze optimize_for_inference", "torch.jit._freeze"),
            Restore("torch.jit", "fork wait", "torch.jit._async"),
            Restore("torch.jit", "set_fusion_strategy", "torch.jit._fuser"),
        ),
    ),
    Entry(
        "moved-modules",
        "torch 1.9",
        "`from torch.tensor import Tensor`, `torch.nn._VF`, `torch._overrides`, and the profiler's helpers",
        (
            Custom("torch", f"{_INTERNALS}:alias_modules"),
            Restore("torch.nn", "_VF", "torch"),
            Supply("torch._overrides", "torch.overrides"),
            Restore(
                "torch.autograd.profiler",
                "FunctionEventAvg Interval format_time=_format_time format_time_share=_format_time_share "
                "format_memory=_format_memory",
                "torch.autograd.profiler_util",
            ),
        ),
        (Name("torch.tensor.Tensor"),),
        (r"No module named 'torch\.(?:tensor|nn\._VF)'",),
    ),
    Entry(
        "renamed-functions",
        "torch 1.2",
        "`torch.set_deterministic`, `is_deterministic`, `absolute_`, `jit.get_trace_graph`, "
        "`hub._download_url_to_file` and `distributed.dist_backend`",
        (
            Restore("torch", "set_deterministic=use_deterministic_algorithms absolute_=abs_", "torch"),
            Restore("torch", "is_deterministic=are_deterministic_algorithms_enabled", "torch"),
            Restore("torch.jit", "get_trace_graph=_get_trace_graph", "torch.jit"),
            Restore("torch.hub", "_download_url_to_file=download_url_to_file", "torch.hub"),
            Restore("torch.utils.model_zoo", "_download_url_to_file=download_url_to_file HASH_REGEX", "torch.hub"),
            Restore("torch.distributed", "dist_backend=Backend", "torch.distributed"),
        ),
    ),
    Entry(
        "loader-next",
        "torch 1.13",
        "`iter(loader).next()`",
        (Restore(f"{_DATA}.dataloader:_BaseDataLoaderIter", "next=next_batch", ".for_torch.loaders"),),
        (Pattern("next() of an iterator"),),
    ),
    Entry(
        "loader-internals",
        "torch 1.1",
        "Names that a script's own collate function or loader took from torch, such as `numpy_type_map` and `T_co`",
        (
            Restore(f"{_DATA}._utils.collate", "numpy_type_map error_msg_fmt _use_shared_memory", _INTERNALS),
            Restore(f"{_DATA}._utils.pin_memory", "pin_memory_batch=pin_memory", f"{_DATA}._utils.pin_memory"),
            Restore(f"{_DATA}.dataloader", "pin_memory_batch=pin_memory", f"{_DATA}._utils.pin_memory"),
            Restore(f"{_DATA}.dataloader", "numpy_type_map _use_shared_memory T T_co", _INTERNALS),
            Restore(f"{_DATA}.dataset", "T T_co", _INTERNALS),
            Restore(f"{_DATA}.sampler", "T_co", _INTERNALS),
            Restore(f"{_DATA}.distributed", "T_co", _INTERNALS),
            Restore("torch._utils", "_accumulate=accumulate", "itertools"),
        ),
    ),
    Entry(
        "layer-internals",
        "torch 1.2",
        "Helpers that a script's own layer took from torch, such as `weak_module`, `check_forward_input`, "
        "`conv2d_forward`, `_pointwise_loss` and `zero_gradients`",
        (
            Restore(
                "torch._jit_internal",
                "weak_module=unchanged weak_script=unchanged weak_script_method=unchanged",
                _INTERNALS,
            ),
            Restore("torch.nn:RNNCellBase", "check_forward_input check_forward_hidden", _INTERNALS),
            Restore("torch.nn:Conv2d", "conv2d_forward", _INTERNALS),
            Restore("torch.nn:SyncBatchNorm", "_specify_ddp_gpu_num", _INTERNALS),
            Restore("torch.nn.modules.linear", "_LinearWithBias", _INTERNALS),
            Restore("torch.nn.modules.module", "ModuleAttributeError=AttributeError", "builtins"),
            Restore("torch.nn.functional", "_pointwise_loss", _INTERNALS),
            Restore("torch.nn.functional", "_pad=pad", "torch.nn.functional"),
            Restore("torch.nn.grad", "_grad_input_padding", _INTERNALS),
            Restore("torch.autograd.gradcheck", "zero_gradients", _INTERNALS),
        ),
        tuple(map(Method, ("check_forward_input", "check_forward_hidden", "_specify_ddp_gpu_num"))),
    ),
    Entry(
        "scheduler-internals",
        "torch 1.8",
        "`SAVE_STATE_WARNING`, `ReduceLROnPlateau.is_better`, and the helpers of `GradScaler`",
        (
            Restore("torch.optim.lr_scheduler", "SAVE_STATE_WARNING", _OPTIMIZING),
            Restore("torch.optim.lr_scheduler:ReduceLROnPlateau", "is_better", _OPTIMIZING),
            Restore(
                "torch.cuda.amp.grad_scaler",
                "_MultiDeviceReplicator _refresh_per_optimizer_state",
                "torch.amp.grad_scaler",
            ),
        ),
    ),
    Entry(
        "pickled-layers",
        "torch 1.2",
        "A model that an older torch pickled whole, whose layers lack newer attributes, and Adagrad's old state",
        (
            Wrap("torch.nn:Module", "__setstate__", ".for_torch.pickled:set_state"),
            Wrap("torch.nn:Upsample", "__setstate__", ".for_torch.pickled:set_upsample_state"),
            Wrap("torch.nn:RNNBase", "__setstate__", ".for_torch.pickled:set_rnn_state"),
            Wrap("torch.optim:Adagrad", "__setstate__", f"{_OPTIMIZING}:adagrad_state"),
        ),
        errors=(
            r"object has no attribute '(?:divisor_override|label_smoothing|include_last_offset|approximate|log_target"
            r"|norm_first|_flat_weights|recompute_scale_factor)'",
            r"'(?:Hardsigmoid|Hardswish|SmoothL1Loss|EmbeddingBag|MultiheadAttention|Transformer)' object has no "
            r"attribute '(?:inplace|beta|padding_idx|batch_first)'",
            r"'Parameter(?:List|Dict)' object has no attribute '(?:_size|_keys)'",
            r"recompute_scale_factor is not meaningful with an explicit size",
        ),
        advice="Opening such a file also needs `--trust-checkpoints`.",
    ),
    Entry(
        "stored-schedulers",
        "torch 1.2",
        "A scheduler that an older torch pickled whole, and the old state of `MultiStepLR` and `CyclicLR`",
        (
            Custom(_SCHEDULERS, f"{_STORED}:complete_when_unpickled"),
            Restore(f"{_SCHEDULERS}:ReduceLROnPlateau", "_cmp", _STORED),
            Wrap(f"{_SCHEDULERS}:CyclicLR", "load_state_dict", f"{_STORED}:cyclic_state"),
            Wrap(f"{_SCHEDULERS}:MultiStepLR", "get_lr", f"{_STORED}:at_a_milestone"),
            Wrap(f"{_SCHEDULERS}:MultiStepLR", "_get_closed_form_lr", f"{_STORED}:at_an_epoch"),
        ),
        errors=(
            r"object has no attribute '(?:_step_count|use_beta1|_schedule_phases|_scale_fn_custom|elements)'",
            r"KeyError: '_scale_fn_custom'|_exp_range_scale_fn\(\) missing|IndexError: list index out of range",
        ),
        raised_at=r"torch.optim.lr_scheduler\.py\S*, line \d+, in \S+\n(?: {4}.*\n)*\w+Error",
        advice="The milestones of torch 1.0, 1.2 and 1.3 are a list. Today's scheduler uses a milestone as an index "
        "into it, and may get a wrong rate before it raises. That is cured too. A script's own scheduler still has "
        "to call its base's `__init__`.",
    ),
)
