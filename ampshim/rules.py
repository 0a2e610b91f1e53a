"""The cast table. Data only: both engines, `ampshim rules`, the docs and the tests read it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import Any


class Policy(enum.Enum):
    """What happens to a call's floating-point tensors. The value is the wording of the docs."""

    HALF = "16-bit"
    ATTENTION = "16-bit, mask kept finite"
    RNN = "16-bit, weights kept flat"
    FLOAT = "fp32 at O1"
    ALWAYS_FLOAT = "fp32 at every level"
    PROMOTE = "widest input"
    NATIVE = "torch's own promotion"
    SUM = "mask kept finite, eps kept or named"
    SCALE = "mask kept finite"
    QUOTIENT = "widest input at O1"
    PAIRWISE = "widest input, place by place"
    QUANTIZE = "scale in fp32"
    OBSERVE = "fp32, with its statistics"
    WRITE = "destination's dtype"
    FILL = "constant clamped to the dtype"
    STATISTICS = "running statistics' dtype"
    WINDOW = "built in fp32"


@dataclass(frozen=True)
class Rule:
    """The rule of one op, in all of its forms: function, method, in-place and `out=`."""

    # The name is relative to torch, torch.Tensor and torch.nn.functional, or starts with that of the `library`.
    name: str
    policy: Policy
    reason: str
    # These name the builtins and ATen operators that torch calls below the Python function.
    kernels: tuple[str, ...]
    # This is False for a rule that NVIDIA's last apex.amp has. Those cast fp32 calls too, and added ones never do.
    added: bool = True
    # torch refuses mixed dtypes here, so the op needs a guard at O2 and O3 as well.
    strict: bool = True
    # Only the CPU lacks the 16-bit kernel, and only there does the op run in fp32.
    cpu_lacks: bool = False
    # The op takes sparse operands, whose 16-bit kernels are mostly missing.
    sparse: bool = False
    # The op has a guard at the built-in O1 too: it is not one ATen operator, or is too hot for a Python kernel.
    in_python: bool = False
    # The rule is torch's CUDA autocast's. apex runs the op in 16 bits, and the apex engine keeps apex's results.
    from_autocast: bool = False
    # The op's kernel in torch's autocast follows another policy on some device, and cannot stand in for this rule.
    autocast_differs: bool = False
    # Models call the op often, and its builtin takes the operator's arguments, so a kernel may call that instead.
    is_hot: bool = False
    # The op belongs to this package, and not to torch.
    library: str | None = None
    # The argument at this place is the weight.
    weight_at: int | None = None
    # On a matrix, the op is the product with its weight's transpose, plus its bias.
    is_affine: bool = False
    # The op is one step of an RNN, whose weights come one by one, and not as a list.
    is_cell: bool = False
    # The first argument is an equation, which may describe a product that sums over nothing.
    takes_equation: bool = False
    # The first argument is a list of tensors, for which apex has a registry of its own.
    takes_sequence: bool = False
    # The op is a norm, some of whose orders need a matrix's singular values.
    takes_order: bool = False
    # Given a `dtype`, the op's kernel widens a dense input as it reads.
    widens_by_keyword: bool = False
    # The norm is one of matrices, whatever the dimensions of its input.
    of_matrices: bool = False
    # The arguments from this place on may be constants.
    constants_from: int = 1
    # The constant may be given as a tensor of no dimensions.
    constant_may_be_tensor: bool = False
    # The op writes its first argument, though its name has no underscore at the end to say so.
    in_place: bool = False
    # The op moves a tensor to the host, and it is the result that is widened.
    to_host: bool = False
    # The op takes its second argument away from its first.
    subtracts: bool = False
    # The argument at this place may be an additive mask.
    mask_at: int | None = None
    # The op's constants are bounds, which may be there to keep a value away from 0 or 1.
    takes_bounds: bool = False
    # torch's own Python functions, such as `normalize`, put a floor under a norm with this op. Any tiny number serves.
    floors_norms: bool = False
    # The op uses this eps, unless it is given another at the place `eps_at` or by keyword.
    eps: float | None = None
    eps_at: int | None = None
    # From this version of torch on, the eps is only a floor under a norm, for which any tiny number serves.
    eps_is_floor_since: tuple[int, int] | None = None

    @property
    def guard_casts_at_o1(self) -> bool:
        """Whether a guard applies the rule as at O1. apex's own keep apex's reach: torch.softmax is not F.softmax."""
        return self.added or self.in_python

    @property
    def summary(self) -> str:
        return "fp32 on the CPU" if self.cpu_lacks and self.added else self.policy.value


def _rules(policy: Policy, reason: str, names: str, prefix: str = "", **flags: Any) -> list[Rule]:
    """Expand a list of names. `name=a,b` spells out the kernels where they differ from the name."""
    rules = []
    for word in names.split():
        name, spelled, kernels = (prefix + word).partition("=")
        below = tuple(filter(None, kernels.split(","))) if spelled else (name.replace(".", "_"),)
        rules.append(Rule(name, policy, reason, below, **flags))
    return rules


_FAST = "Tensor Cores run it fast, and it accumulates in fp32."
_RANGE = "Its result or its running total leaves fp16's range or precision."
_NORM = "A norm's variance needs fp32, and its weights are fp32."
_LOSS = "A loss needs fp32's range, and its targets are fp32."
_MIXED = "torch refuses operands of different dtypes."
_SUM = "A mask of -1e9 would overflow a sum that stays in fp16, and an eps of 1e-8 would vanish in it."
_NO_KERNEL = "torch has no sound 16-bit kernel for it."
_NO_CPU_KERNEL = "Only the CPU has no 16-bit kernel for it."
_UPSAMPLE = ",".join(
    [f"upsample_{mode}" for mode in "nearest1d nearest2d nearest3d linear1d bilinear2d bicubic2d trilinear3d".split()]
    + [f"_upsample_{mode}" for mode in "nearest_exact1d nearest_exact2d nearest_exact3d".split()]
    + ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa", "_upsample_inter_area2d"]
)

# fmt: off
_APEX = [
    *_rules(Policy.HALF, _FAST, """
        conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc
        linear prelu addr addbmm baddbmm""", added=False),
    *_rules(Policy.HALF, _FAST, "addmm addmv bmm matmul mm mv __matmul__", added=False, sparse=True),
    *_rules(Policy.RNN, "cuDNN wants input, state and weights in one dtype, and the weights in one buffer.", """
        gru lstm rnn_relu rnn_tanh gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell""", added=False),
    *_rules(Policy.FLOAT, _RANGE, f"""
        acos asin cosh erfinv exp expm1 log log10 log2 reciprocal rsqrt sinh tan pow __pow__= __rpow__= __ipow__=
        cumprod cumsum dist prod std sum var renorm norm=norm,frobenius_norm normalize=
        softplus softmax softmin= log_softmax gelu interpolate={_UPSAMPLE}""", added=False, strict=False),
    *_rules(Policy.FLOAT, "Code that moves a result to the host expects fp32.", "cpu=", added=False, strict=False),
    *_rules(Policy.FLOAT, _NORM, """
        layer_norm=layer_norm,native_layer_norm group_norm=group_norm,native_group_norm
        cosine_similarity""", added=False),
    *_rules(Policy.FLOAT, _NORM, "local_response_norm", added=False, strict=False, in_python=True),
    *_rules(Policy.FLOAT, "Sampling positions need fp32's precision.",
            "grid_sample=grid_sampler,grid_sampler_2d,grid_sampler_3d", added=False, autocast_differs=True),
    *_rules(Policy.FLOAT, _LOSS, """
        binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy=cross_entropy_loss hinge_embedding_loss
        kl_div l1_loss margin_ranking_loss mse_loss multilabel_soft_margin_loss=
        nll_loss=nll_loss,nll_loss2d,nll_loss_nd poisson_nll_loss smooth_l1_loss soft_margin_loss
        triplet_margin_loss""", added=False),
    *_rules(Policy.FLOAT, _LOSS, "multi_margin_loss multilabel_margin_loss", added=False, cpu_lacks=True),
    *_rules(Policy.ALWAYS_FLOAT, _NO_KERNEL, "ctc_loss", added=False),
    *_rules(Policy.PROMOTE, _MIXED, "bilinear cross dot", added=False),
    *_rules(Policy.NATIVE, "torch promotes mixed operands by itself.", """
        add addcdiv addcmul atan2 cat div eq equal ge gt le lt mul ne stack __div__ __eq__ __ge__ __gt__ __idiv__
        __le__ __lt__ __ne__ __rdiv__ __rtruediv__""", added=False),
    # Only the operators have guards. torch reports `a + b` to subclasses, modes and torch.compile as `Tensor.add`,
    # which they must find to be torch's own.
    *_rules(Policy.SUM, _SUM, "__add__ __iadd__ __isub__ __radd__ __rsub__ __sub__", added=False, in_python=True),
    *_rules(Policy.SCALE, "A mask that is multiplied by -1e9 would overflow fp16.",
            "__imul__ __mul__ __rmul__", added=False, in_python=True),
    *_rules(Policy.QUOTIENT, "torch would round an fp32 divisor with no dimensions, such as a sum, to 16 bits.",
            "__itruediv__ __truediv__", added=False, strict=False, in_python=True),
]

_ADDED = [
    *_rules(Policy.HALF, "A matrix product under another name: it must agree with bmm.", """
        einsum tensordot inner chain_matmul linalg.matmul linalg.multi_dot"""),
    *_rules(Policy.HALF, "The convolution below conv1d and its kin, which scripts and traces also call.",
            "convolution _convolution"),
    *_rules(Policy.ATTENTION, "Two matrix products, and a mask whose constants may not fit fp16.",
            "scaled_dot_product_attention"),
    *_rules(Policy.FLOAT, "The fused evaluation path meets fp32 weights, and holds a norm and a softmax.", """
        _native_multi_head_attention _transformer_encoder_layer_fwd"""),
    *_rules(Policy.ALWAYS_FLOAT, "fp16 FFTs need a GPU and a power-of-two size, and their sums overflow.",
            "stft istft rfft irfft ifft fft=fft"),
    *_rules(Policy.ALWAYS_FLOAT, "fp16 FFTs need a GPU and a power-of-two size, and their sums overflow.", """
        fft fft2 fftn hfft hfft2 hfftn ifft ifft2 ifftn ihfft ihfft2 ihfftn
        irfft irfft2 irfftn rfft rfft2 rfftn""", prefix="fft."),
    *_rules(Policy.ALWAYS_FLOAT, "Few ops take a complex number of two 16-bit halves.",
            "complex polar view_as_complex"),
    *_rules(Policy.WINDOW, "Some versions of torch cannot build the window in 16 bits.", """
        bartlett_window blackman_window hamming_window hann_window kaiser_window""", in_python=True),
    *_rules(Policy.WINDOW, "Some versions of torch cannot build the window in 16 bits.", """
        bartlett blackman cosine exponential gaussian general_cosine general_hamming hamming hann kaiser nuttall
        """, prefix="signal.windows.", in_python=True),
    *_rules(Policy.ALWAYS_FLOAT, _NO_KERNEL, """
        cholesky cholesky_ex cond det eig eigh eigvals eigvalsh householder_product inv inv_ex
        ldl_factor ldl_factor_ex ldl_solve lstsq lu lu_factor lu_factor_ex lu_solve matrix_exp matrix_power
        matrix_rank matrix_sqrth pinv polar qr slogdet solve solve_ex solve_triangular svd svdvals tensorinv tensorsolve
        vander""", prefix="linalg."),
    *_rules(Policy.ALWAYS_FLOAT, _NO_KERNEL, """
        cholesky cholesky_inverse cholesky_solve det geqrf inverse logdet lu=_lu_with_info lu_solve lu_unpack
        matrix_exp matrix_power nuclear_norm orgqr ormqr pinverse qr slogdet svd triangular_solve vander
        cdist pdist logcumsumexp histogram histogramdd quantile nanquantile"""),
    *_rules(Policy.ALWAYS_FLOAT, _NO_KERNEL, "pca_lowrank svd_lowrank", in_python=True),
    *_rules(Policy.ALWAYS_FLOAT, "CUDA has no fp16 kernel for it.", "angle histc igamma igammac"),
    *_rules(Policy.FLOAT, _RANGE + " The spectral and nuclear norms run in fp32 at every level.",
            "linalg.matrix_norm linalg.norm"),
    *_rules(Policy.FLOAT, _RANGE, "linalg.vector_norm", strict=False),
    *_rules(Policy.FLOAT, "torch.amp runs it in fp32 on CUDA. The apex engine keeps apex's 16 bits.",
            "log1p logsumexp", strict=False, from_autocast=True),
    *_rules(Policy.ALWAYS_FLOAT, _NO_KERNEL, """
        airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u
        chebyshev_polynomial_v chebyshev_polynomial_w erfcx gammainc gammaincc hermite_polynomial_h
        hermite_polynomial_he i1 i1e laguerre_polynomial_l legendre_polynomial_p log_ndtr modified_bessel_i0
        modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 ndtri scaled_modified_bessel_k0
        scaled_modified_bessel_k1 shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u
        shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w spherical_bessel_j0 zeta""", prefix="special."),
    *_rules(Policy.FLOAT, _RANGE, """
        digamma entr erf erfc erfinv exp2 expit expm1 gammaln i0 i0e log1p log_softmax logit logsumexp
        multigammaln ndtr polygamma psi round sinc softmax xlog1py xlogy""", prefix="special.", strict=False),
    *_rules(Policy.ALWAYS_FLOAT, "Sparse kernels mostly lack 16 bits.", """
        sparse.addmm=_sparse_addmm sparse.mm=_sparse_mm sparse.sampled_addmm sparse.sum=_sparse_sum
        sparse.softmax=_sparse_softmax sparse.log_softmax=_sparse_log_softmax hspmm smm sspaddmm"""),
    *_rules(Policy.ALWAYS_FLOAT, "Sparse kernels mostly lack 16 bits.", "dsmm hsmm spmm", in_python=True),
    *_rules(Policy.FLOAT, _LOSS + " apex and CUDA autocast ban it instead.", "binary_cross_entropy"),
    *_rules(Policy.FLOAT, _LOSS, "huber_loss"),
    *_rules(Policy.FLOAT, _LOSS, """
        gaussian_nll_loss linear_cross_entropy triplet_margin_with_distance_loss""", in_python=True),
    *_rules(Policy.FLOAT, _NORM, "rms_norm"),
    *_rules(Policy.STATISTICS, "The running statistics are written in place, so they must not be cast.", """
        batch_norm=batch_norm,native_batch_norm instance_norm""", in_python=True),
    *_rules(Policy.PROMOTE, _MIXED, """
        allclose cartesian_prod embedding_bag heaviside isclose lerp meshgrid vdot linalg.cross linalg.vecdot
        _weight_norm"""),
    *_rules(Policy.PAIRWISE, _MIXED, "_foreach_lerp", in_python=True),
    *_rules(Policy.ALWAYS_FLOAT, _NO_KERNEL, """
        _fake_quantize_learnable_per_channel_affine _fake_quantize_learnable_per_tensor_affine
        quantize_per_channel quantize_per_tensor quantize_per_tensor_dynamic"""),
    *_rules(Policy.QUANTIZE, "Its kernel takes no 16-bit scale.", "fake_quantize_per_channel_affine", in_python=True),
    *_rules(Policy.OBSERVE, "Its kernel wants fp32, and its moving averages would stall in 16 bits.",
            "fused_moving_avg_obs_fake_quant", in_python=True),
    *_rules(Policy.PROMOTE, "It multiplies matrices inside, and must not lose precision on fp32 input.", """
        affine_grid=affine_grid_generator corrcoef cov"""),
    *_rules(Policy.PROMOTE, _NO_CPU_KERNEL, """
        avg_pool3d binomial _sample_dirichlet _standard_gamma rrelu""", cpu_lacks=True),
    *_rules(Policy.WRITE, "An indexed write refuses a source of another dtype, and a constant that does not fit.", """
        index_add index_copy index_fill index_put index_reduce masked_fill masked_scatter put
        scatter scatter_add scatter_reduce"""),
    *_rules(Policy.WRITE, "An indexed write refuses a source of another dtype, and a constant that does not fit.",
            "__setitem__", in_python=True),
    *_rules(Policy.FILL, "A mask constant such as -1e9 does not fit fp16.", """
        clamp clamp_max clamp_min clip fill fill_diagonal full full_like hardtanh new_full
        pad=pad,constant_pad_nd pad_sequence threshold where""", in_python=True),
    *_rules(Policy.ALWAYS_FLOAT, "Box coordinates and areas leave fp16's range and precision.", """
        batched_nms box_area box_iou complete_box_iou distance_box_iou generalized_box_iou nms
        """, prefix="torchvision.ops.", in_python=True, library="torchvision"),
    *_rules(Policy.FLOAT, "Features, boxes and offsets must share a dtype, and positions need fp32.", """
        deform_conv2d ps_roi_align ps_roi_pool roi_align roi_pool
        """, prefix="torchvision.ops.", in_python=True, library="torchvision"),
]

_QUIRKS: dict[str, dict[str, Any]] = {
    """linear prelu conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc
       convolution _convolution""": {"weight_at": 1},
    "gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell": {"is_cell": True},
    "dot einsum gelu lerp linalg.vector_norm masked_fill scaled_dot_product_attention": {"is_hot": True},
    "linear": {"is_affine": True},
    "einsum": {"takes_equation": True},
    "cat stack": {"takes_sequence": True},
    "linalg.vector_norm": {"widens_by_keyword": True},
    "linalg.norm": {"takes_order": True},
    "linalg.matrix_norm": {"takes_order": True, "of_matrices": True},
    "fill index_fill masked_fill": {"constant_may_be_tensor": True},
    "__setitem__": {"in_place": True, "constants_from": 2, "mask_at": 2},
    "__ipow__ __iadd__ __imul__ __itruediv__": {"in_place": True},
    "__isub__": {"in_place": True, "subtracts": True},
    "__sub__": {"subtracts": True},
    "baddbmm": {"mask_at": 0, "autocast_differs": True},
    "clamp clamp_max clip hardtanh": {"takes_bounds": True},
    "clamp_min": {"takes_bounds": True, "floors_norms": True},
    "cosine_similarity": {"eps": 1e-8, "eps_at": 3, "eps_is_floor_since": (1, 13)},
    "cosine_embedding_loss": {"eps": 1e-12},
    "poisson_nll_loss": {"eps": 1e-8, "eps_at": 4},
    "cpu": {"to_host": True},
}

# fp32() does not see inside torch's Python functions, so there those that hide a product need rules of their own.
FP32_ONLY = _rules(Policy.HALF, _FAST, "multi_head_attention_forward __rmatmul__")

# Operators with these prefixes keep torch's autocast: they sit below the public ops, where traced graphs call them.
BACKEND_PREFIXES = ("_", "cudnn_", "miopen_", "mkldnn_")

# The CPU lacks these kernels in torch 2.3, and has them in 2.13. An op with a rule above keeps it on other devices.
OLDER_CPU_LACKS = _rules(Policy.PROMOTE, _NO_CPU_KERNEL, """
    adaptive_max_pool3d binary_cross_entropy cross_entropy grid_sample i0 isin max_unpool2d max_unpool3d mse_loss
    nll_loss pad smooth_l1_loss special.i0e trace""")
# fmt: on

RULES: dict[str, Rule] = {rule.name: rule for rule in _APEX + _ADDED}
for _names, _fields in _QUIRKS.items():
    RULES.update({name: replace(RULES[name], **_fields) for name in _names.split()})
