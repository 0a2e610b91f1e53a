"""What torch's Python interface has lost, and no flag puts back."""

from __future__ import annotations

from ..entries import Cure, Entry
from ..signs import Call, Method, Name, Pattern, Sign


def _edit(name: str, since: str, what: str, advice: str, error: str, *signs: Sign, raised_at: str = "") -> Entry:
    return Entry(name, since, what, signs=signs, errors=(error,), cure=Cure.EDIT, advice=advice, raised_at=raised_at)


def _names(owner: str, names: str) -> list[Sign]:
    return [Name(f"{owner}.{name}") for name in names.split()]


ROWS = (
    _edit(
        "integer-division",
        "torch 1.7",
        "An index that came from `/` of integer tensors, as in a beam search, or from arithmetic with a float",
        "Write `//`, or put `.long()` on the index. Today it is a float with no error, so no flag can change it.",
        r"tensors used as indices must be long|Expected dtype int(?:32 or int|32/int)?64 for index",
        Pattern("index from a division"),
    ),
    _edit(
        "index-on-the-gpu",
        "torch 1.13",
        "A CPU tensor with an index that is on the GPU",
        "Write `index.cpu()`, or move the tensor to the GPU.",
        r"indices should be either on cpu or on the same device as the indexed tensor \(cpu\)",
    ),
    _edit(
        "write-to-a-leaf",
        "torch 1.7",
        "An in-place op on a view of a parameter, as in `bias.view(3, -1)[:, 4] += 1`",
        "Put it inside `with torch.no_grad():`.",
        r"a view of a leaf Variable that requires grad is being used in an in-place operation",
    ),
    _edit(
        "write-after-relu",
        "torch 1.9",
        "An in-place op on a ReLU's result, as in `out += residual`",
        "Write `out = out + residual`, and leave `inplace=True` off a dropout that follows a ReLU.",
        r"modified by an inplace operation: .* output 0 of Relu",
    ),
    _edit(
        "step-before-backward",
        "torch 1.5",
        "`optimizer.step()` between a forward pass and its backward pass, as in some GANs",
        "Step after the last backward pass, or run the forward pass again. The old gradient mixed two sets of weights.",
        r"modified by an inplace operation: .* output 0 of (?:AsStrided|T)(?:Backward0?)?,",
    ),
    _edit(
        "write-to-a-functions-view",
        "torch 1.7",
        "An in-place op on the result of a custom `Function` that returns its input, as in a gradient reversal",
        "Return `x.clone()` from its `forward`. The old gradient left out its `backward`.",
        r"This view was created inside a custom Function",
    ),
    _edit(
        "overlapping-write",
        "torch 1.6",
        "A write that overlaps its source, as in `x[:-1] = x[1:]`",
        "Put `.clone()` on the source.",
        r"some elements of the input tensor and the written-to tensor refer to a single memory location",
    ),
    _edit(
        "write-to-an-expansion",
        "torch 1.2",
        "A write to a tensor from `expand`, as when such a buffer is loaded",
        "Put `.clone()` after the `expand`.",
        r"more than one element of the written-to tensor refers to a single memory location",
    ),
    Entry(
        "resize-of-data",
        "torch 1.1",
        "`x.data.resize_(...)`",
        signs=tuple(Call(f".{name}", when="only on `.data`") for name in ("resize_", "resize_as_")),
        cure=Cure.EDIT,
        advice="Write `x.data = x.data.resize_(...)`. Today `x` keeps its size, with no error.",
    ),
    _edit(
        "no-gradient",
        "torch 2.0",
        "`weight.grad.data` after `zero_grad()`",
        "Write `zero_grad(set_to_none=False)`.",
        r"'NoneType' object has no attribute",
        raised_at=r"\.grad\.\w",
    ),
    _edit(
        "number-for-step",
        "torch 1.12",
        "A plain number that a script puts in an optimizer's `state[weight]['step']`",
        "Write `torch.tensor(0.0)`.",
        r"`state_steps` argument must contain a list of singleton tensors",
    ),
    _edit(
        "step-as-a-number",
        "torch 1.12",
        "An optimizer's `state[weight]['step']` as an index, or in `range` or JSON",
        "Write `int(step)`.",
        r"only integer tensors of a single element can be converted to an index|Tensor is not JSON serializable",
        raised_at=r"""\[['"]step['"]\]""",
    ),
    _edit(
        "own-group",
        "torch 1.11",
        "A group that a script puts into the `param_groups` of torch's optimizer by hand",
        "Write `optimizer.add_param_group(group)`, which fills in the newer options.",
        r"KeyError: '(?:maximize|foreach|fused|capturable|differentiable|decoupled_weight_decay)'",
        raised_at=r"torch.optim.\w+\.py",
    ),
    _edit(
        "several-devices",
        "torch 1.6",
        "A device such as `'cuda:0,1'` or `'cuda: 0'`",
        "Write `'cuda:0'`, which is all that it meant.",
        r"Invalid device string: 'cuda:(?:\d+,| +\d|0\d)",
    ),
    _edit(
        "ddp-on-several-devices",
        "torch 1.9",
        "`DistributedDataParallel` with several `device_ids`",
        "Start a process for each GPU, as `torchrun` does, and give each its own.",
        r"device_ids can only be None or contain a single element",
    ),
    _edit(
        "negative-deviation",
        "torch 1.9",
        "A normal draw whose deviation is negative, as in `Normal(mean, log_variance).sample()`",
        "Write `deviation.abs()`, which draws from the same distribution. If it is NaN, the run has diverged.",
        r"normal expects (?:all elements of )?std >= 0",
    ),
    _edit(
        "list-of-tensors",
        "NumPy 1.20",
        "`np.array` or `np.sum` of a list of tensors that are on the GPU or need a gradient",
        "Put `.item()` or `.detach().cpu()` on each. Write `sum(tensors)` where the gradient is needed.",
        r"can't convert cuda:\d+ device type tensor to numpy|Can't call numpy\(\) on Tensor that requires grad",
        raised_at=r"\.(?:array|sum|mean|average|std|median|max|min)\([\s\S]*in __array__",
    ),
    _edit(
        "floats-for-integers",
        "Python 3.10",
        "`torch.LongTensor` of a list that holds NumPy's floats or booleans",
        "Write `torch.from_numpy(np.array(values)).long()`.",
        r"'numpy\.(?:float\d+|bool_?)' object cannot be interpreted as an integer",
        raised_at=r"Tensor\(|tensor\(",
    ),
    _edit(
        "numpy-dtype",
        "NumPy 2.0",
        "`dtype=np.bool` in a function of torch's",
        "Write `torch.bool`. `np.bool` was Python's own `bool`, and is now another type.",
        r"argument 'dtype' must be torch\.dtype, not type|invalid combination of arguments - got .*\btype\b",
        raised_at=r"\b(?:np|numpy)\.bool\b",
    ),
    _edit(
        "scale-factor",
        "torch 1.7",
        "`interpolate` with a tensor or an array for `scale_factor`",
        "Put `.tolist()` on it.",
        r"upsample_\w+\(\) received an invalid combination of arguments - got \(\w+, NoneType, ",
    ),
    _edit(
        "zero-margin",
        "torch 2.1",
        "A triplet loss with `margin=0`",
        "Give a tiny margin, such as 1e-30.",
        r"margin (?:to|must) be greater than 0, got 0",
    ),
    _edit(
        "ordered-members",
        "torch 2.5",
        "`move_to_end` or `popitem(last=)` on a module's `_modules` or `_parameters`",
        "They are plain dicts now. Write `members[name] = members.pop(name)`, or `popitem()`.",
        r"'dict' object has no attribute 'move_to_end'|popitem\(\) takes no keyword",
        raised_at=r"\._(?:modules|parameters|buffers)\.",
    ),
    _edit(
        "labels-beyond-one",
        "torch 2.1",
        "`BCELoss` with a target outside 0 to 1, such as a GAN's noisy labels",
        "Use `BCEWithLogitsLoss` without the sigmoid, or clamp the target. On a GPU the error is a device-side assert.",
        r"all elements of target should be between 0 and 1",
    ),
    _edit(
        "ragged-batch",
        "torch 1.6",
        "A loader's batch of lists that differ in length",
        "Pad them, or give a `collate_fn`. They were cut to the shortest.",
        r"each element in list of batch should be of equal size",
    ),
    _edit(
        "own-loader-iterator",
        "torch 1.2",
        "`_DataLoaderIter` and the private loops of its workers",
        "Write `iter(loader)`. Move a subclass's work into a `batch_sampler` or a `collate_fn`.",
        r"(?:name|attribute) '(?:_DataLoaderIter|_worker_loop|_pin_memory_loop|ManagerWatchdog|_set_SIGCHLD_handler)'",
        *_names(
            "torch.utils.data.dataloader",
            "_DataLoaderIter _worker_loop _pin_memory_loop ManagerWatchdog _set_SIGCHLD_handler",
        ),
    ),
    _edit(
        "old-distributed",
        "torch 1.2",
        "`torch.distributed.deprecated` and `DistributedDataParallelCPU`",
        "Use torch.distributed and `DistributedDataParallel`, which takes a model on the CPU too.",
        r"No module named 'torch\.(?:distributed|nn\.parallel)\.deprecated'|'DistributedDataParallelCPU'",
        Name("torch.distributed.deprecated"),
        *_names("torch.nn.parallel", "deprecated distributed_cpu DistributedDataParallelCPU"),
    ),
    _edit(
        "multigpu-collectives",
        "torch 2.2",
        "`all_reduce_multigpu` and its kind",
        "Start a process for each GPU, and call the collective without `_multigpu`.",
        r"(?:name|attribute) '\w+_multigpu'",
        *(
            Name(f"torch.distributed.{name}_multigpu")
            for name in ("broadcast", "all_reduce", "reduce", "all_gather", "reduce_scatter")
        ),
    ),
    _edit(
        "pstrf",
        "torch 1.2",
        "`torch.pstrf`, the pivoted Cholesky factorization",
        "torch has none now. Use `scipy.linalg.lapack.dpstrf`.",
        r"has no attribute 'pstrf'",
        Name("torch.pstrf"),
        Method("pstrf"),
    ),
    _edit(
        "named-tensors",
        "torch 2.13",
        "Named tensors",
        "Give dimensions by number, or install an older torch.",
        r"has no attribute '(?:refine_names|align_to|align_as|align_tensors|has_names)'",
        Name("torch.align_tensors"),
        *map(Method, ("refine_names", "align_as")),
    ),
    _edit(
        "onnx-arguments",
        "torch 1.11",
        "`torch.onnx.export` with `example_outputs` or another removed argument",
        "Leave the argument out.",
        r"export\(\) got an unexpected keyword argument",
        Call(
            "torch.onnx.export",
            has="aten export_raw_ir _retain_param_name example_outputs strip_doc_string enable_onnx_checker "
            "use_external_data_format",
        ),
    ),
)
