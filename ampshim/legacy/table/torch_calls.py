"""The calls that torch once took, and now refuses."""

from __future__ import annotations

from ..entries import Change, Cure, Custom, Entry, Restore, Wrap
from ..signs import Call, Pattern

_F, _TENSOR, _SCHEDULERS = "torch.nn.functional", "torch:Tensor", "torch.optim.lr_scheduler"
_MASKS, _INTEGERS, _VIEWS = ".for_torch.ops.masks", ".for_torch.ops.integers", ".for_torch.ops.views"
_CHECKS, _FOURIER = ".for_torch.ops.checks", ".for_torch.ops.fourier"
_SIGNATURES, _OPTIMIZING, _LOADERS = ".for_torch.signatures", ".for_torch.optimizing", ".for_torch.loaders"
_TRANSFORMERS, _CONV = ".for_torch.transformers", "torch.nn.modules.conv"
_WITH_VERBOSE = """LRScheduler LambdaLR MultiplicativeLR StepLR MultiStepLR ConstantLR LinearLR ExponentialLR
    SequentialLR PolynomialLR CosineAnnealingLR CyclicLR CosineAnnealingWarmRestarts OneCycleLR ReduceLROnPlateau"""


def _ops(names: str, by: str) -> tuple[Change, ...]:
    """Functions of torch's, and the methods of the same names."""
    return Wrap("torch", names, by), Wrap(_TENSOR, names, by)


def _inits(module: str, classes: str, by: str) -> tuple[Change, ...]:
    return tuple(Wrap(f"{module}:{name}", "__init__", by) for name in classes.split())


ROWS = (
    Entry(
        "checkpoints",
        "torch 2.6",
        "`torch.load` of a file that holds more than tensors and plain values",
        (Custom("torch.serialization", ".loading_pickles:trust"),),
        tuple(Call(f"{owner}.load", lacks="weights_only pickle_module") for owner in ("torch", "torch.serialization")),
        (r"Weights only load failed", r"Cannot use ``weights_only=True`` with"),
        Cure.TRUST,
        "Loading a file then runs any code that is in it, so use the flag only for files that you trust.",
        watches=(Custom("torch.serialization", ".loading_pickles:watch"),),
    ),
    Entry(
        "local-rank",
        "torch 2.0",
        "A script that declares `--local_rank`, where torch's launcher now passes `--local-rank`",
        (Custom("argparse", ".local_rank:translate"),),
        (Pattern("--local_rank"),),
        (r"unrecognized arguments: --local-rank",),
        advice="Only for argparse. It also acts in `parse_known_args`, which would give each process the default rank.",
        watches=(Custom("argparse", ".local_rank:watch"),),
        always=True,
    ),
    Entry(
        "stft",
        "torch 2.0",
        "`stft` without `return_complex`, and `istft` of real pairs",
        (Wrap("torch._VF", "stft", f"{_FOURIER}:stft"), Wrap("torch", "istft", f"{_FOURIER}:istft")),
        tuple(Call(f"{owner}.stft", lacks="return_complex") for owner in ("torch", "torch.functional")),
        (r"stft requires the return_complex parameter", r"istft requires a complex-valued input"),
    ),
    Entry(
        "uint8-masks",
        "torch 2.1",
        "A uint8 mask in `masked_fill`, `masked_select`, `masked_scatter`, `x[mask] = 0` or attention",
        (
            *_ops("masked_fill masked_fill_ masked_select masked_scatter masked_scatter_", f"{_MASKS}:masked"),
            Wrap(_TENSOR, "__setitem__ index_put_ index_put", f"{_MASKS}:put"),
            Wrap(_TENSOR, "__invert__", f"{_MASKS}:invert"),
            Wrap(_F, "_canonical_mask", f"{_MASKS}:attention_mask"),
        ),
        (Pattern("uint8 mask"),),
        (
            r"only supports boolean masks, but got mask with dtype (?:unsigned char|Byte)",
            r"masked_select: expected BoolTensor for mask",
            r"only bool and floating types of \w+ are supported",
        ),
        advice="`~mask` of uint8 now gives 255 and 254. Here 254 counts as false, and the first `~` is reported. "
        "After it, each uint8 mask costs a sync, and is refused if it holds 2 to 253.",
    ),
    Entry(
        "float64-masks",
        "torch 2.0",
        "A float64 `attn_mask`, as from NumPy",
        (Wrap(_F, "multi_head_attention_forward", f"{_MASKS}:wide_attention_mask"),),
        errors=(r"got: input double, batch1: ", r"attn_mask\.dtype: double", r"invalid dtype for bias"),
        advice="A `key_padding_mask` of the floats 0 and 1 would not mask today, so it still raises. Put `.bool()` on "
        "it. To tell costs a sync.",
        raised_at="multi_head_attention_forward",
    ),
    Entry(
        "comparisons",
        "torch 1.2",
        "Arithmetic on a comparison, as in `1 - (a > b)`, `-mask`, `mask.argmax()` or `mask &= uint8_mask`",
        (
            *_ops("sub rsub __sub__ __rsub__", f"{_MASKS}:subtract"),
            Wrap(_TENSOR, "sub_ __isub__", f"{_MASKS}:subtract_in_place"),
            *_ops("neg __neg__ argmax argmin topk", f"{_MASKS}:count"),
            Wrap(_TENSOR, "__iand__ __ior__ __ixor__ __imul__ mul_", f"{_MASKS}:combine"),
        ),
        (Pattern("arithmetic on a comparison"),),
        (
            r"(?:Subtraction|Negation), the `-` operator, (?:with|on) (?:a|two) bool tensors?",
            r"arg(?:max|min)\(\): does not support bool input|topk does not support bool",
            r"result type Byte can't be cast to the desired output type Bool",
        ),
        advice="The result is uint8, as it was. A comparison's own result cannot hold a count, so `mask += 1` raises.",
    ),
    Entry(
        "integer-labels",
        "torch 1.7",
        "Labels from `torch.full(size, 1)`, which gave floats",
        (
            Wrap(_F, "binary_cross_entropy binary_cross_entropy_with_logits", f"{_INTEGERS}:loss"),
            Wrap("torch", "full", f"{_INTEGERS}:full"),
            Wrap(_TENSOR, "uniform_ normal_", f"{_INTEGERS}:draw"),
            Wrap(
                _TENSOR, "fill_ copy_ __setitem__ masked_fill masked_fill_ scatter_ index_fill_", f"{_INTEGERS}:write"
            ),
            Wrap("torch", "full_like", f"{_INTEGERS}:write"),
        ),
        (Pattern("torch.full of an integer"),),
        (
            r"Found dtype Long but expected (?:Float|Half)",
            r"result type \w+ can't be cast to the desired output type Long",
        ),
        advice="A later `fill_(0.9)` loses its fraction. That is reported, and the loss then raises.",
        raised_at="binary_cross_entropy",
    ),
    Entry(
        "integers-in-place",
        "torch 1.8",
        "`count /= 2`, `count += 1.0`, `index.clamp_(0, float_tensor)` and `torch.div(a, b, out=count)` on an integer "
        "tensor",
        (
            Wrap(_TENSOR, "div_ __itruediv__ __idiv__", f"{_INTEGERS}:divide_in_place"),
            Wrap("torch", "div", f"{_INTEGERS}:divide"),
            Wrap(_TENSOR, "add_ sub_ mul_ fmod_ remainder_ __iadd__ __isub__ __imul__ __imod__", f"{_INTEGERS}:update"),
            *_ops("clamp_ clamp_min_ clamp_max_", f"{_INTEGERS}:clamp"),
        ),
        errors=(r"result type Float can't be cast to the desired output type (?:Long|Int|long int)",),
        advice="Division and a bound's fraction cut toward zero. Both raise for int64 once the script has called "
        "`torch.full` of an integer with no dtype, which gave floats. So does any other fraction, as in "
        "`count *= 0.9`, which gave zero, and a float that the tensor cannot hold.",
        raised_at=r"(?<!/)/=|\b(?:div_?|clamp\w*_|fmod_|remainder_)\(|[-+*%]= *\d+\.0*(?!\d)",
    ),
    Entry(
        "scatter-of-a-scalar",
        "torch 1.5",
        "`scatter` of a tensor with no dimensions, as in `one_hot.scatter_(1, labels, torch.tensor(1.0))`",
        _ops("scatter scatter_", f"{_CHECKS}:scatter"),
        errors=(r"same number of dimensions as src tensor", r"Expected self\.dtype to be equal to src\.dtype"),
        advice="A float for an integer tensor still raises, and so does a number that the tensor cannot hold.",
        raised_at=r"scatter_?\(.*, *(?:src=)?[\w.()]+(?:tensor\([-\d.]+\)|\.(?:sum|max|min|mean)\(\))\)",
    ),
    Entry(
        "view",
        "torch 1.7",
        "`view` of a result that was contiguous, as in the top-k accuracy's `correct[:k].view(-1)`",
        (Wrap(_TENSOR, "view view_as", f"{_VIEWS}:view"),),
        (Pattern("view of a transposed comparison"),),
        (r"view size is not compatible with input tensor's size and stride",),
        advice="The result is laid out anew, so the view is a true one. That needs torch 2.1, and no other view of the "
        "result may be alive. Before torch 2.10, an op that keeps its result for the backward pass, as `relu` does, "
        "counts as one. In those cases, write `reshape`.",
    ),
    Entry(
        "write-to-a-chunk",
        "torch 1.7",
        "An in-place op on a piece from `chunk`, `split` or `unbind`, as in `q *= scale`",
        # torch.split calls the method.
        (*_ops("chunk split_with_sizes unbind", f"{_VIEWS}:pieces"), Wrap(_TENSOR, "split", f"{_VIEWS}:pieces")),
        errors=(r"is the output of a function that returns multiple views",),
        advice="The gradient is the true one, which torch 1.1's was not always.",
    ),
    Entry(
        "lengths",
        "torch 1.7",
        "`pack_padded_sequence` with lengths on the GPU",
        (Wrap("torch._VF", "_pack_padded_sequence", f"{_SIGNATURES}:pack"),),
        (Pattern("lengths that may be on the GPU"),),
        (r"'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda",),
    ),
    Entry(
        "default-tensor-type",
        "torch 1.9",
        "Shuffling and `random_split` after `set_default_tensor_type('torch.cuda.FloatTensor')`",
        (
            Wrap("torch", "randperm randint", f"{_LOADERS}:draw"),
            Wrap("torch.utils.data.dataset", "randperm", f"{_LOADERS}:draw"),
        ),
        (Call("torch.set_default_tensor_type", when="a type of CUDA's"),),
        (r"Expected a 'cuda' device type for generator but found 'cpu'",),
        raised_at=r"rand(?:perm|int)\(",
    ),
    Entry(
        "data-parallel",
        "torch 1.5",
        "`next(self.parameters())` inside `DataParallel`, and `view` of an input that it split along a later dimension",
        (
            Wrap("torch.nn:Module", "parameters", ".for_torch.replicas:parameters"),
            Wrap("torch.nn.parallel.comm", "scatter", ".for_torch.replicas:scatter"),
        ),
        (Pattern("next(parameters()) under DataParallel"),),
        (r"Caught StopIteration in replica",),
        advice="The first GPU's part of such an input is always copied, as it was. A loop over a replica's parameters "
        "still finds none.",
    ),
    Entry(
        "loss-shapes",
        "torch 1.7",
        "`BCELoss` with a target of another shape, and margin and cosine losses that broadcast",
        (
            Wrap(_F, "binary_cross_entropy", f"{_CHECKS}:cross_entropy"),
            Wrap(_F, "margin_ranking_loss triplet_margin_loss", f"{_CHECKS}:margin_loss"),
            Wrap("torch", "cosine_embedding_loss", f"{_CHECKS}:cosine_loss"),
        ),
        errors=(
            r"Using a target size .* is deprecated\. Please ensure they have the same size",
            r"margin_ranking_loss : All input tensors should have same dimension",
            r"\dD target tensor expects \dD input tensors, .* \[\d+, .* and \[\d+, ",
            r"0D or 1D target tensor expected, multi-target not",
            r"The anchor, positive, and negative tensors are expected to have the same number of dimensions",
        ),
        raised_at=r"binary_cross_entropy|margin_\w*loss|cosine_embedding_loss",
    ),
    Entry(
        "gradient-shapes",
        "torch 1.3",
        "`loss.backward(torch.FloatTensor([1]))`, as in a WGAN: a gradient with more dimensions than its output",
        (Wrap("torch.autograd", "_make_grads", f"{_CHECKS}:gradients"),),
        errors=(r"Mismatch in shape: grad_output\[\d+\] has a shape of torch\.Size\(\[\d",),
    ),
    Entry(
        "conv1d-on-images",
        "torch 1.11",
        "A `Conv1d` whose kernel has two dimensions, as in `kernel_size=(1, 3)`",
        (Wrap("torch.nn:Conv1d", "_conv_forward", f"{_CHECKS}:conv1d"),),
        errors=(r"input to conv1d, but got input of size: \[\d+, \d+, \d+, \d+\]",),
    ),
    Entry(
        "own-transformer-layers",
        "torch 2.0",
        "A script's own attention, block, layer or stack in one of torch's transformers, with no `is_causal`",
        (
            Wrap("torch.nn:Transformer", "forward", f"{_TRANSFORMERS}:transformer"),
            Wrap("torch.nn:TransformerEncoder", "__init__", f"{_TRANSFORMERS}:new_encoder"),
            Wrap("torch.nn:TransformerEncoder", "forward", f"{_TRANSFORMERS}:encoder"),
            Wrap("torch.nn:TransformerDecoder", "forward", f"{_TRANSFORMERS}:decoder"),
            Wrap("torch.nn:TransformerEncoderLayer", "forward", f"{_TRANSFORMERS}:encoder_layer"),
            Wrap("torch.nn:TransformerDecoderLayer", "forward", f"{_TRANSFORMERS}:decoder_layer"),
        ),
        errors=(
            r"keyword argument '(?:tgt_)?is_causal'|_block\(\) takes \d positional arguments but",
            r"has no attribute '(?:self_attn|batch_first|_qkv_same_embed_dim|in_proj_bias)'",
        ),
        advice="An attention that takes any keyword still needs `batch_first = False`, and gets its masks as floats.",
        raised_at=r"modules.transformer\.py",
    ),
    Entry(
        "norm-checks",
        "torch 1.5",
        "An instance norm or a group norm of single values, and batch norm with `eps=0`",
        (
            Wrap(_F, "_verify_spatial_size", f"{_CHECKS}:any_size"),
            Wrap(_F, "group_norm", f"{_CHECKS}:group_norm"),
            Wrap(_F, "batch_norm", f"{_CHECKS}:batch_norm"),
        ),
        errors=(r"Expected more than 1 spatial element when training", r"batch_norm eps must be positive"),
    ),
    Entry(
        "distribution-checks",
        "torch 1.8",
        "A value outside a distribution's support, as in `Bernoulli(p).log_prob(pixels)`",
        (Custom("torch.distributions", f"{_CHECKS}:distributions"),),
        errors=(r"Expected value argument .* to be within the support",),
        advice="`validate_args` is off by default, as it was, so a NaN in a parameter passes too.",
    ),
    Entry(
        "scheduler-verbose",
        "torch 2.7",
        "A scheduler's `verbose` and `print_lr`",
        (
            *_inits(_SCHEDULERS, _WITH_VERBOSE, f"{_OPTIMIZING}:scheduler"),
            Wrap(f"{_SCHEDULERS}:LRScheduler", "step", f"{_OPTIMIZING}:step"),
            Wrap(f"{_SCHEDULERS}:CosineAnnealingWarmRestarts", "step", f"{_OPTIMIZING}:step"),
            Wrap(f"{_SCHEDULERS}:ReduceLROnPlateau", "_reduce_lr", f"{_OPTIMIZING}:reduce"),
            Restore(f"{_SCHEDULERS}:LRScheduler", "print_lr", _OPTIMIZING),
            Custom(_SCHEDULERS, f"{_OPTIMIZING}:answer_verbose"),
        ),
        (Call(f"{_SCHEDULERS}.*", has="verbose"),),
        (
            r"(?:LR|Plateau|Restarts|LRScheduler)\.__init__\(\) got an unexpected keyword argument 'verbose'",
            r"LRScheduler\.__init__\(\) takes from 2 to 3 positional arguments but 4",
        ),
    ),
    # This comes after "scheduler-verbose", so that its wrapper runs first.
    Entry(
        "plateau-arguments",
        "torch 1.7",
        "`ReduceLROnPlateau` with `verbose` as its fifth argument, and a `threshold` after it",
        _inits(_SCHEDULERS, "ReduceLROnPlateau", f"{_OPTIMIZING}:plateau"),
        errors=(r"ReduceLROnPlateau\.__init__\(\) got multiple values for argument 'threshold'",),
    ),
    Entry(
        "scheduler-groups",
        "torch 2.10",
        "A scheduler with fewer or more rates than its optimizer has groups, as after `add_param_group`",
        (Custom(_SCHEDULERS, f"{_OPTIMIZING}:allow_other_groups"),),
        errors=(r"zip\(\) argument \d is (?:shorter|longer)",),
        advice="A group with no rate keeps its own, as it did.",
        raised_at=r"lr_scheduler\.py",
    ),
    Entry(
        "parameter-format",
        "torch 1.12",
        "A format such as `{:.2f}` for a parameter with no dimensions",
        (Wrap("torch.nn:Parameter", "__format__", f"{_SIGNATURES}:format_number"),),
        errors=(r"unsupported format string passed to Parameter\.__format__",),
    ),
    Entry(
        "adam-betas",
        "torch 2.6",
        "Adam with an integer among its betas, as in `betas=(0, 0.9)`",
        _inits("torch.optim", "Adam AdamW", f"{_OPTIMIZING}:adam"),
        (Pattern("integer among betas"),),
        (r"betas must be either both floats or both Tensors",),
    ),
    Entry(
        "clip-of-nothing",
        "torch 2.0",
        "`clip_grad_value_` while no weight has a gradient",
        (Custom("torch.nn.utils.clip_grad", f"{_OPTIMIZING}:clip_nothing"),),
        errors=(r"Expected !nested_tensorlist\[0\]\.empty\(\)",),
        raised_at="clip_grad_value_",
    ),
    Entry(
        "optimizer-wrappers",
        "torch 1.8",
        "A subclass of `Optimizer`, such as Lookahead, that does not call `Optimizer.__init__`",
        (Custom("torch.optim", f"{_OPTIMIZING}:spare_init"),),
        (Pattern("Optimizer without __init__"),),
        (r"object has no attribute '(?:_optimizer_\w+_hooks|defaults)'",),
        raised_at=r"optimizer\.py",
    ),
    Entry(
        "sampler",
        "torch 2.2",
        "`Sampler.__init__(data_source)`",
        (Custom("torch.utils.data", f"{_LOADERS}:take_data_source"),),
        (Pattern("data_source for Sampler"),),
        (r"object\.__init__\(\) takes exactly one argument", r"Sampler\(\) takes no arguments"),
        raised_at=r"(?i)sampler|data_?source|dataset",
    ),
    Entry(
        "loader-arguments",
        "torch 2.0",
        "`prefetch_factor=2` with no workers, and a subclass of `Subset` with its own `__getitem__`",
        (
            *_inits("torch.utils.data", "DataLoader", f"{_LOADERS}:loader"),
            *_inits("torch.utils.data", "Subset", f"{_LOADERS}:subset"),
        ),
        errors=(
            r"prefetch_factor option could only be specified in multi",
            r"overrides __getitem__ but not __getitems__",
        ),
        advice="A dataset whose own `__getitem__` today's loader skips with no error is reported.",
    ),
    Entry(
        "gelu",
        "torch 1.12",
        "`F.gelu(x, approximate=True)`, from the torch in NVIDIA's containers",
        (Wrap(_F, "gelu", f"{_SIGNATURES}:gelu"),),
        (Pattern("boolean for gelu"),),
        (r"gelu\(\): argument 'approximate' must be str, not bool",),
    ),
    Entry(
        "strict-types",
        "torch 1.9",
        "An RNN with NumPy's integers for sizes, a convolution with `padding=True`, and 1 for `True` in an RNN, "
        "`pad_sequence` or `model.train`",
        (
            *_inits("torch.nn", "RNNBase", f"{_SIGNATURES}:rnn"),
            *_inits(_CONV, "_ConvNd", f"{_SIGNATURES}:conv_sizes"),
            Wrap("torch._C._nn", "pad_sequence", f"{_SIGNATURES}:pad_sequence"),
            Wrap("torch.nn:Module", "train", f"{_SIGNATURES}:train"),
        ),
        errors=(
            r"(?:_size should be of type int|(?:bias|batch_first) should be of type bool), got: u?(?:int|bool)",
            r"training mode is expected to be boolean|pad_sequence\(\): argument 'batch_first'.* not int",
            r"(?:conv\w+d|pad)\(\)(?:.* element of type bool| received an invalid[\s\S]*tuple of \(bool)",
        ),
    ),
    Entry(
        "padding-modes",
        "torch 1.5",
        "A convolution with a `padding_mode` that torch does not know, such as `'zero'` or `'same'`",
        _inits(_CONV, "_ConvNd", f"{_SIGNATURES}:padding_mode"),
        errors=(r"padding_mode must be one of",),
        advice="It pads with zeros, as it did. A script's subclass still raises.",
    ),
    Entry(
        "conv-subclasses",
        "torch 1.9",
        "A script's own convolution that calls `_ConvNd.__init__`, `_conv_forward` or `_output_padding` the old way",
        (
            *_inits(_CONV, "_ConvNd", f"{_SIGNATURES}:conv"),
            Wrap("torch.nn:Conv2d", "_conv_forward", f"{_SIGNATURES}:conv_forward"),
            Wrap("torch.nn.modules.conv:_ConvTransposeNd", "_output_padding", f"{_SIGNATURES}:output_padding"),
        ),
        signs=(Call("torch.nn.modules.conv._ConvNd", when="no padding mode"),),
        errors=(
            r"__init__\(\) missing 1 required positional argument: 'padding_mode'",
            r"(?:_conv_forward|_output_padding)\(\) missing 1 required positional argument",
        ),
    ),
    Entry(
        "dropped-defaults",
        "torch 1.11",
        "`linspace` and `logspace` without `steps`, and `frobenius_norm` without `dim`",
        (
            Wrap("torch", "linspace logspace", f"{_SIGNATURES}:spaced"),
            Wrap("torch", "frobenius_norm", f"{_SIGNATURES}:frobenius_norm"),
        ),
        signs=(Call("torch.linspace", when="no steps"), Call("torch.logspace", when="no steps")),
        errors=(
            r"(?:lin|log)space\(\) received an invalid combination of arguments - "
            r"got \(\w+, [\w=]+(?:\)|, (?!steps)\w+=)",
            r"frobenius_norm\(\) missing 1 required positional arguments?: \"dim\"",
        ),
    ),
    Entry(
        "renamed-keywords",
        "torch 1.12",
        "`ParameterList(parameters=)`, `ScriptModule(optimize=)`, and the adaptive softmax's `input=`",
        (
            Wrap("torch.nn:ParameterList", "__init__ append extend", f"{_SIGNATURES}:parameter_list"),
            Wrap("torch.nn:AdaptiveLogSoftmaxWithLoss", "forward", f"{_SIGNATURES}:adaptive_softmax"),
            *_inits("torch.jit", "ScriptModule", f"{_SIGNATURES}:script_module"),
        ),
        (Call("torch.nn.ParameterList", has="parameters"),),
        (
            r"ParameterList\.\w+\(\) got an unexpected keyword argument 'parameters?'",
            r"ScriptModule\.__init__\(\) got an unexpected keyword argument 'optimize'",
            r"WithLoss\.forward\(\) got an unexpected keyword argument '(?:input|target)'",
        ),
    ),
    Entry(
        "profiler-use-cuda",
        "torch 2.14",
        "`torch.autograd.profiler.profile(use_cuda=)`",
        _inits("torch.autograd.profiler", "profile", f"{_SIGNATURES}:profile"),
        (Call("torch.autograd.profiler.profile", has="use_cuda"),),
        (r"profile\.__init__\(\) got an unexpected keyword argument 'use_cuda'",),
    ),
    Entry(
        "extension-paths",
        "torch 2.6",
        "`include_paths(cuda=)` and `library_paths(cuda=)`, in a `setup.py`",
        (Wrap("torch.utils.cpp_extension", "include_paths library_paths", f"{_SIGNATURES}:build_paths"),),
        (Call("torch.utils.cpp_extension.*_paths", has="cuda"),),
        (r"_paths\(\) got an unexpected keyword argument 'cuda'",),
    ),
)
