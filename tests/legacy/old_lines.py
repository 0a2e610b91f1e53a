"""Lines of old torch code, each under its entry and under a release of torch that ran it.

What they gave there is in tests/fixtures/old-torch.json. To record a new line, run this module on that release:

    python -m tests.legacy.old_lines
"""

import ast
import base64
import contextlib
import io
import json
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

RECORD = Path(__file__).resolve().parents[1] / "fixtures/old-torch.json"
RELEASE = ".".join(torch.__version__.split(".")[:2])
PRELUDE = """
import torch, torch.utils.data as data, torch.utils.model_zoo, torch.nn.functional as F, numpy as np
from torch import nn
from torch.optim import lr_scheduler as lrs

def wave(*shape):
    return (torch.arange(float(np.prod(shape))) ** 2 * 0.7 + 1).sin().view(*shape)

def sgd():
    return torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)

def rates(scheduler, *args):
    for _ in range(3):
        scheduler.step(*args)
    return scheduler.optimizer.param_groups[0]["lr"]

def stepped(scheduler, steps=3):
    [scheduler.step() for _ in range(steps)]
    return scheduler

def cyclic(steps):
    return stepped(lrs.CyclicLR(sgd(), 0.1, 1, 2, mode="triangular2"), steps)

def course(scheduler, *args):
    return [(rates(scheduler, *args), scheduler.optimizer.param_groups[0]["momentum"]) for _ in range(2)]

def loaded(scheduler, state):
    scheduler.load_state_dict(state)
    return scheduler

class Attend(nn.Module):
    def forward(self, query, key, value, key_padding_mask=None, attn_mask=None):
        return (query * key.mean(0)).masked_fill(attn_mask[:, :1, None], 2) + key_padding_mask.sum(), None

def filled(layer):
    for weight in layer.parameters():
        weight.data.copy_(wave(*weight.shape))
    return layer

x, A, B = wave(2, 3), wave(3, 3) + 2 * torch.eye(3), wave(3, 2)
S, m = A @ A.t(), torch.tensor([[1, 0, 1], [0, 0, 1]]).byte()
"""
_FFTS = """
    torch.fft(wave(2, 5, 2), 1); torch.fft(wave(3, 4, 2), 2, True); wave(2, 2, 3, 2).fft(3)
    torch.ifft(wave(2, 5, 2), 1, normalized=True); wave(3, 4, 2).ifft(signal_ndim=2)
    torch.rfft(wave(2, 5), 1); wave(3, 4).rfft(2, True); torch.rfft(wave(3, 4), 2, onesided=False).view(-1)
    torch.irfft(torch.rfft(wave(6), 1), 1); wave(3, 4).rfft(2).irfft(2, signal_sizes=(3, 4))
    torch.irfft(wave(2, 6, 2), 1, onesided=False); torch.irfft(wave(2, 5, 2), 1, True, False)
    torch.irfft(torch.rfft(wave(3, 4), 2, onesided=False), 2, onesided=False)
    torch.autograd.grad((torch.irfft(B.requires_grad_(), 1, onesided=False) * wave(3)).sum(), B)
    torch.autograd.grad((torch.rfft(x.requires_grad_(), 1) * wave(2, 2, 2)).sum(), x)"""
_SCHEDULERS = """
    LambdaLR(sgd(), lambda e: 0.5**e; MultiplicativeLR(sgd(), lambda e: 0.5; StepLR(sgd(), 2; MultiStepLR(sgd(), [1]
    ConstantLR(sgd(); LinearLR(sgd(); ExponentialLR(sgd(), 0.5; PolynomialLR(sgd(); CosineAnnealingLR(sgd(), 5
    CyclicLR(sgd(), 0.1, 1, 4; CosineAnnealingWarmRestarts(sgd(), 2; OneCycleLR(sgd(), 1, 10"""


def _each(text):
    """Lines that are split at semicolons too."""
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


# For each entry and release, this has pieces of code that end in an expression.
TABLE = {
    "torch._six": {
        "1.1": [
            "from torch._six import *\nfrom torch._six import PY2, PY3, inf, nan\nPY2, PY3, inf, nan != nan",
            "from torch._six import container_abcs as c, string_classes as s, int_classes as i\nstr((c.Set, s, i))",
            "s = torch._six\nrepr((s.FileNotFoundError, s.StringIO, s.imap, s.exec_, s.builtins, s.queue.Queue))",
            "s = torch._six\ns.collections.__name__, s.io.__name__, s.math.pi, s.istuple(x.max(0)), s.istuple([])",
            """
            class Meta(type): pass
            class Kind(torch._six.with_metaclass(Meta, dict)): pass
            Kind.size = lambda self: 3
            type(Kind) is Meta, Kind.__bases__ == (dict,), torch._six.get_function_from_type(Kind, "size")(0)""",
            "try: torch._six.raise_from(KeyError(), OSError())\nexcept KeyError as e: c = e.__cause__\nrepr(c)",
            "c = data._utils.collate\nrepr((c.string_classes, c.int_classes, c.container_abcs.Sized))",
            "nn.utils.clip_grad.inf",
            "repr(nn.modules.utils.container_abcs.Iterable)",
        ],
        "1.6": [
            "torch._six.PY37, repr(data.dataloader.string_classes)",
        ],
    },
    "fft-functions": {"1.1": _each(_FFTS)[:6], "1.6": _each(_FFTS)[6:]},
    "lapack-names": {
        "1.1": _each("""
            tuple(torch.gesv(B, A)); B.gesv(A)[0]; tuple(torch.gels(B, A)); B.gels(A)[0]
            torch.potrf(S); S.potrf(upper=False); torch.potri(S.potrf()); S.potrf(False).potri(False)
            torch.potrs(B, S.potrf()); B.potrs(S.potrf(False), upper=False)
            tuple(torch.trtrs(B, A)); B.trtrs(A, False, True)[0]; torch.trtrs(B, A, unitriangular=True)[0]
            tuple(torch.btrifact(A[None])); tuple(A[None].btrifact_with_info())"""),
        "1.0": _each("""
            torch.btrisolve(B[None, :, 0], *A[None].btrifact()); B[None].btrisolve(*A[None].btrifact())
            torch.btriunpack(*wave(2, 3, 3).btrifact())"""),
    },
    "eig-solve-lstsq": {
        "1.6": [
            *_each("""
            torch.eig(wave(3, 3)); torch.solve(B, A); wave(2, 3, 2).solve(A); torch.solve(wave(3, 3), wave(3, 3, 3) + A)
            torch.lstsq(wave(4, 2), wave(4, 3)); torch.lstsq(wave(2, 2), wave(2, 3)); wave(3).lstsq(B).solution
            torch.matrix_rank(B); torch.matrix_rank(A, 1.9); torch.matrix_rank(torch.ones(3, 3).triu(), symmetric=True)
            torch.autograd.grad(torch.solve(B, A.requires_grad_()).solution.sum(), A)"""),
            "values, vectors = torch.tensor([[1.0, -2, 0], [3, 1, 1], [0, 1, 4]]).eig(True)\nvalues, vectors.abs()",
            "out = torch.empty(0), torch.empty(0)\ntorch.solve(B, A, out=out)\nout",
        ],
    },
    "symeig": {
        "1.13": _each("""
            torch.symeig(A); A.symeig(upper=False).eigenvalues; torch.symeig(A, eigenvectors=True).eigenvectors.abs()
            torch.autograd.grad(torch.symeig(S.requires_grad_(), True)[0][0], S)""")
    },
    "qr-cholesky": {"1.13": _each("torch.qr(B); B.qr(some=False).Q; torch.cholesky(S); S.triu().cholesky(upper=True)")},
    "torchscript": {
        "1.13": [
            *_each("""
            torch.jit.script(filled(nn.Linear(3, 2)))(x); torch.jit.trace(nn.Tanh(), A)(S)
            torch.jit.trace_module(filled(nn.Linear(3, 2)), {"forward": A})(x)
            torch.jit.freeze(torch.jit.script(filled(nn.Linear(3, 2)).eval()))(x)
            torch.jit.optimize_for_inference(torch.jit.trace(filled(nn.Linear(3, 2)).eval(), A))(x)
            torch.jit.wait(torch.jit.fork(torch.neg, x))
            torch.jit.set_fusion_strategy(torch.jit.set_fusion_strategy([("STATIC", 7)]))"""),
            "import io\nfile = io.BytesIO()\ntorch.jit.save(torch.jit.script(filled(nn.Linear(3, 2))), file)\n"
            "torch.jit.load(io.BytesIO(file.getvalue()))(x)",
            "from torch.jit import interface, script_method\ninterface.__name__, script_method.__name__",
        ]
    },
    "moved-modules": {
        "1.1": [
            "from torch.tensor import Tensor\nTensor is torch.Tensor, torch.tensor([1])",
            "from torch.nn import _VF\n_VF.dropout(x, 0.0, True)",
        ],
        "1.6": [
            "from torch._overrides import has_torch_function, handle_torch_function\nhas_torch_function([x])",
            "p = torch.autograd.profiler\np.format_time(1500), p.format_time_share(1, 8), p.format_memory(9)[0]",
            "p = torch.autograd.profiler\np.FunctionEventAvg().count, p.Interval(1, 3).elapsed_us()",
        ],
    },
    "renamed-functions": {
        "1.0": ["torch.utils.model_zoo.HASH_REGEX.search('net-ab12.pth').group(1)"],
        "1.1": _each("callable(torch.jit.get_trace_graph); torch.distributed.dist_backend.GLOO"),
        "1.6": _each("torch.absolute_(x); callable(torch.hub._download_url_to_file)"),
        "1.7": ["torch.set_deterministic(False)\ntorch.is_deterministic()"],
    },
    "loader-next": {"1.6": ["batches = iter(data.DataLoader([3, 4]))\nbatches.next(), batches.next()"]},
    "loader-internals": {
        "1.1": [
            "repr(sorted(data._utils.collate.numpy_type_map.items()))",
            "data._utils.collate._use_shared_memory, '{}' in data._utils.collate.error_msg_fmt",
            "data._utils.pin_memory.pin_memory_batch({'a': [1]})['a']",
            "from torch._utils import _accumulate\nlist(_accumulate([1, 2, 3]))",
        ],
        "1.13": [
            "repr((data.dataset.T_co, data.dataset.T, data.sampler.T_co, data.distributed.T_co, data.dataloader.T))"
        ],
    },
    "layer-internals": {
        "1.1": [
            """
            from torch._jit_internal import weak_module, weak_script, weak_script_method
            @weak_module
            class Twice(nn.Module):
                @weak_script_method
                def forward(self, x):
                    return x * 2
            Twice()(x), weak_script(lambda: 1)()""",
            "cell = nn.GRUCell(3, 2)\ncell.check_forward_input(x), cell.check_forward_hidden(x, wave(2, 2), '[0]')",
            "from torch.autograd.gradcheck import zero_gradients\nx.grad = x + 1\nzero_gradients([x, A, 1])\nx.grad",
            "F._pointwise_loss(lambda a, b: a - b, None, x, (x * 3).requires_grad_(), 'sum')",
            "F._pointwise_loss(None, torch._C._nn.mse_loss, x, x[0], 'mean')",
        ],
        "1.4": ["filled(nn.Conv2d(1, 1, 2)).conv2d_forward(x[None, None], wave(1, 1, 2, 2))"],
        "1.6": [
            "nn.grad._grad_input_padding(wave(1, 1, 3, 3), (1, 1, 8, 9), (2, 2), (1, 0), (3, 4), (2, 1))",
            "nn.modules.linear._LinearWithBias(2, 3).bias.shape, F._pad(x, (1, 0))",
            "issubclass(nn.modules.module.ModuleAttributeError, AttributeError)",
            "norm = nn.SyncBatchNorm(2)\nnorm._specify_ddp_gpu_num(1)\nnorm.ddp_gpu_size",
        ],
    },
    "scheduler-internals": {
        "1.6": ["isinstance(lrs.SAVE_STATE_WARNING, str)", "lrs.ReduceLROnPlateau(sgd()).is_better(1, 2)"],
        "1.13": [
            "sorted(torch.cuda.amp.grad_scaler._refresh_per_optimizer_state())",
            "torch.cuda.amp.grad_scaler._MultiDeviceReplicator.__name__",
        ],
    },
    "stft": {
        "1.1": _each("torch.stft(wave(20), 8); wave(2, 20).stft(8, 3, 6, torch.hann_window(6), False, onesided=False)"),
        "1.6": _each("""
            torch.istft(wave(5, 4, 2), 8); wave(2, 5, 4, 2).istft(8, 2, window=torch.ones(8), length=5)
            torch.autograd.grad(torch.stft(x.requires_grad_(), 2, 1).pow(2).sum(), x)"""),
    },
    "uint8-masks": {
        "1.1": [
            *_each("""
            x.masked_fill(m, 5); x.masked_fill_(mask=m[0], value=-1e9); torch.masked_fill(x, m, 0); x.masked_fill(~m, 5)
            x.masked_select(m); torch.masked_select(x, ~m); x.masked_scatter(m, A); x.masked_scatter_(~m, A)
            x.masked_fill(1 - m, 2); torch.masked_scatter(x, m, A); x.index_put_((m,), torch.tensor(7.0))
            torch.autograd.grad(x.requires_grad_().masked_fill(m, 0).sum(), x)"""),
            *(f"x[{index}] = 9\nx" for index in ("m", "~m", ":, m[0]")),
        ],
        "1.6": [
            "filled(nn.MultiheadAttention(2, 1))(*[wave(3, 2, 2)] * 3, key_padding_mask=m)",
            "filled(nn.MultiheadAttention(2, 1))(*[wave(3, 2, 2)] * 3, attn_mask=torch.ones(3, 3).triu(1).byte())",
        ],
    },
    "float64-masks": {
        "1.6": [
            "filled(nn.MultiheadAttention(2, 1))(*[wave(3, 2, 2)] * 3, attn_mask=A.double())",
            "filled(nn.TransformerEncoderLayer(4, 2, 2, 0.0))(wave(3, 2, 4), torch.from_numpy(-9 * np.tri(3)))",
        ],
        "1.13": [
            "filled(nn.MultiheadAttention(2, 1)).bfloat16()(*[wave(1, 2, 2).bfloat16()] * 3, "
            "attn_mask=A[:1, :1].double())[1].float()"
        ],
    },
    "comparisons": {
        "1.1": [
            *_each("""
            1 - (x > 0); (x > 0) - (x > 0.9); -(x > 0); torch.neg(x > 0); (x > 0).sub(1, x > 0.9); m - (x > 0.9)
            torch.sub(x > 0, x > 0.9); torch.rsub(x > 0, 1); x - True; m.sub_(x > 0.9); (x > 0).neg()
            (x[0] < 0).argmax(); torch.argmin(x[0] > 0); (x > 0).topk(2)[0]; x.masked_fill(1 - (x > 0), 0)"""),
            *(f"mask = x > 0\nmask {op}= m\nmask.long()" for op in "&|^*"),
        ]
    },
    "integer-labels": {
        "1.1": [
            "F.binary_cross_entropy(x.sigmoid(), torch.full((2, 3), 1))",
            "nn.BCEWithLogitsLoss()(x, torch.full((2, 3), 1).fill_(0))",
            "torch.full((2,), 3, requires_grad=True)",
            "torch.full((2,), 3).uniform_(0.5, 0.5)",
            "torch.full((2,), 3).normal_().dtype == torch.float32",
        ]
    },
    "integers-in-place": {
        "1.1": [
            *(f"n = torch.tensor([7, -7])\nn {op}\nn" for op in ("/= 2", "/= 2.0", "/= n - 4", "+= 1.0", "*= 2.0")),
            "torch.tensor([7, -7]).div_(2).sub_(1.0).clamp_(max=1.0)",
            "n = torch.tensor([0, 0])\ntorch.div(torch.tensor([7, 9]), 2, out=n)\nn",
            *(f"n = torch.tensor([7, -7])\nn {op}\nn" for op in ("+= np.float32(2)", "%= 3.0")),
        ],
        "1.6": _each("""
            torch.tensor([[-1, 9], [2, 3]]).t()[1].clamp_(0, torch.ones(7)[3] * 5 - 1)
            torch.tensor([7, -7]).clamp_(-2.5, max=4.5); torch.clamp_(torch.tensor([7, -7]), np.float32(1), 5)
            torch.tensor([7, 8]).remainder_(5.0).fmod_(3.0)
            torch.tensor([7, -7]).clamp_min_(torch.tensor(-1.5)).clamp_max_(4.0)"""),
    },
    "scatter-of-a-scalar": {
        "1.3": _each("""
            x.scatter_(1, m[:, :1].long(), torch.tensor(5.0)); x.scatter(0, m.long(), torch.tensor(5))
            torch.scatter(x, 1, m.long(), x.sum())"""),
        "1.1": _each("""
            x.scatter_(dim=1, index=m[:, :1].long(), src=torch.tensor(5.0))
            torch.autograd.grad(B.t().scatter(1, m[:, :1].long(), x.requires_grad_().sum()).sum(), x)"""),
    },
    "clip-of-nothing": {"1.13": ["nn.utils.clip_grad_value_(nn.Linear(1, 1).parameters(), 1)"]},
    "view": {
        "1.1": [
            """
            guesses = wave(4, 5).topk(3, 1)[1].t()
            correct = guesses.eq(torch.arange(4).view(1, -1).expand_as(guesses))
            [correct[:k].view(-1).float().sum(0) for k in (1, 2, 3)]""",
            """
            correct = wave(4, 3).t() > 0
            top = correct[1:]
            flat = top.view(-1)
            flat[:2] = 1
            correct[2] = 0
            correct.long(), top.long(), flat.long()""",
            """
            w = nn.Parameter(wave(2, 3, 3, 2))
            hidden = F.conv2d(w.permute(0, 3, 1, 2), wave(4, 2, 2, 2)).relu()
            flat = hidden.view(2, -1)
            flat, torch.autograd.grad((flat * wave(2, 16)).sum(), w)""",
            "x.t().clone().view_as(wave(6))",
        ]
    },
    "write-to-a-chunk": {
        "1.1": [
            f"""
            w = nn.Parameter(wave(3, 3))
            whole = w * 2
            q, k, v = {cut}
            q *= 0.5
            v += k
            whole, q, k, v"""
            for cut in (
                "whole.chunk(3, -1)",
                "torch.chunk(whole, 3)",
                "whole.split(1)",
                "torch.split(whole, [1, 1, 1], 1)",
            )
        ]
        + ["rows = (nn.Parameter(A) * 2).unbind(0)\nrows[1].mul_(3)\nrows"],
    },
    "loss-shapes": {
        "1.1": _each("""
            nn.BCELoss()(wave(3, 1).sigmoid(), wave(3).abs())
            F.binary_cross_entropy(x.sigmoid(), B.abs(), reduction="none")
            F.binary_cross_entropy(wave(3).sigmoid(), wave(3, 1).abs(), wave(3, 1))
            F.triplet_margin_loss(x, x[0], x[1] * 2); F.margin_ranking_loss(B, -B, target=torch.ones(2))
            nn.MarginRankingLoss(0.3)(wave(3, 1), A[:, :1], torch.ones(3))
            nn.CosineEmbeddingLoss(0.1)(x, x.cos(), torch.tensor([[1.0], [-1]]))
            F.cosine_embedding_loss(x, x[:1] + 1, torch.tensor(-1.0), reduction="sum")
            F.cosine_embedding_loss(wave(2, 4, 3), wave(2, 4, 3).cos(), x.sign(), reduction="none")""")
    },
    "norm-checks": {
        "1.1": _each(
            "filled(nn.InstanceNorm2d(3, affine=True))(x[..., None, None]);"
            "F.batch_norm(B, None, None, training=True, eps=0)"
        )
    },
    "distribution-checks": {"1.6": ["torch.distributions.Bernoulli(x.sigmoid()).log_prob(x.abs())"]},
    "plateau-arguments": {
        "1.1": [
            f"rates(lrs.ReduceLROnPlateau(sgd(), 'max', 0.5, 5, {rest}), 1)"
            for rest in ("False, 0.1, 'abs'", "False, threshold=0.1", "0, 0.1")
        ]
    },
    "scheduler-verbose": {
        "1.13": [
            *(f"rates(lrs.{start}, verbose=True))" for start in _each(_SCHEDULERS)),
            "rates(lrs.ReduceLROnPlateau(sgd(), patience=0, verbose=True), 1)",
            "lrs.StepLR(sgd(), 1).print_lr(True, 0, 0.5, 3)",
            "s = lrs.StepLR(sgd(), 2, verbose=False)\nrates(s), s.verbose",
            "o = sgd()\nrates(lrs.SequentialLR(o, [lrs.StepLR(o, 1), lrs.StepLR(o, 1)], [2], verbose=False))",
            """
            class Own(lrs._LRScheduler):
                def __init__(self, optimizer, last_epoch=-1, verbose=False):
                    super().__init__(optimizer, last_epoch, verbose)
                def get_lr(self):
                    return [0.5 ** self.last_epoch]
            rates(Own(sgd(), verbose=True), 2)""",
        ],
    },
    "scheduler-groups": {
        "1.6": [
            "s = lrs.LambdaLR(sgd(), lambda e: 0.5**e)\ns.optimizer.add_param_group({'params': [x]})\n"
            "rates(s), s.optimizer.param_groups[1]['lr']"
        ]
    },
    "gradient-shapes": {
        "1.1": [
            "x.requires_grad_().sin().mean().backward(torch.FloatTensor([-1]))\nx.grad",
            "torch.autograd.grad(x.requires_grad_().sum(1).cos(), x, B, create_graph=True)",
        ]
    },
    "own-transformer-layers": {
        "1.6": [
            """
            class Own(nn.Module):
                def forward(self, src, src_mask=None, src_key_padding_mask=None):
                    return src * 2 + src_mask - src_key_padding_mask
            nn.TransformerEncoder(Own(), 2, nn.Tanh())(x, x[0], src_key_padding_mask=x[1])""",
            """
            class Own(nn.TransformerDecoderLayer):
                def forward(self, x, y, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask):
                    return x * y + tgt_mask - 2 * memory_mask + 3 * tgt_key_padding_mask * memory_key_padding_mask
            nn.TransformerDecoder(Own(2, 1, 2), 2)(A, S, A.t(), A[0], A[1], memory_key_padding_mask=S[2])""",
            """
            layer = nn.TransformerEncoderLayer(4, 1, 2, 0.0)
            layer.self_attn = Attend()
            filled(nn.TransformerEncoder(layer, 2)).eval()(wave(3, 2, 4), A > 0, m > 0)""",
            """
            layer = nn.TransformerEncoderLayer(4, 1, 2, 0.0)
            layer.self_attn = Attend()
            layer.self_attn.batch_first = True
            filled(nn.TransformerEncoder(layer, 2)).eval()(wave(3, 2, 4), A > 0, m > 0)""",
            """
            layer = nn.TransformerDecoderLayer(4, 1, 2, 0.0)
            layer.multihead_attn = Attend()
            filled(layer)(wave(3, 2, 4), wave(3, 2, 4).cos(), A, S > 1, m > 0, m > 1)""",
            """
            class Own(nn.Module):
                def forward(self, src, mask=None, src_key_padding_mask=None):
                    return src * mask.sum() - src_key_padding_mask.sum()
            net = filled(nn.Transformer(4, 1, 1, 1, 2, 0.0, custom_encoder=Own()))
            net(wave(3, 2, 4), wave(3, 2, 4).cos(), A / 9, S, -A, m, m > 0, m > 1)""",
        ],
        "1.13": [
            """
            class Own(nn.TransformerEncoderLayer):
                def _sa_block(self, x, attn_mask, key_padding_mask):
                    return self.self_attn(x, x * 2, x, attn_mask=attn_mask, key_padding_mask=key_padding_mask)[0]
            filled(nn.TransformerEncoder(Own(4, 2, 2, 0.0, norm_first=True), 2))(wave(3, 2, 4), A, m > 0)""",
            """
            class Own(nn.TransformerEncoderLayer):
                def _sa_block(self, x, attn_mask, key_padding_mask, scale=2):
                    return (scale * x).masked_fill(key_padding_mask[..., None], 1)
            net = filled(nn.TransformerEncoder(Own(4, 2, 2, 0.0, batch_first=True), 2)).eval()
            net(wave(2, 3, 4), None, m > 0)""",
            """
            class Own(nn.TransformerDecoderLayer):
                def _mha_block(self, x, memory, attn_mask, key_padding_mask):
                    return x * memory + attn_mask.sum()
            filled(nn.TransformerDecoder(Own(4, 2, 2, 0.0, norm_first=True), 2))(*[wave(3, 2, 4)] * 2, A, S)""",
        ],
    },
    "conv1d-on-images": {
        "1.6": _each("""
            filled(nn.Conv1d(1, 2, (1, 2), dilation=2))(x[None, None])
            filled(nn.Conv1d(2, 2, (1, 3), (1, 2), (0, 1), groups=2, bias=False))(wave(1, 2, 2, 4))""")
    },
    "parameter-format": {"1.6": ["p = nn.Parameter(torch.tensor(0.25))\nf'{p:.3f}', '{:6.1e}'.format(p)"]},
    "adam-betas": {
        "1.6": [
            f"x.grad = x * x\no = torch.optim.{call}\no.step()\no.step()\nx"
            for call in ("Adam([x], 0.1, (0, 0.9))", "AdamW([x], betas=[np.float32(0.5), 0])")
        ]
    },
    "optimizer-wrappers": {
        "1.6": [
            """
            class Lookahead(torch.optim.Optimizer):
                def __init__(self, inner):
                    self.inner, self.param_groups, self.state = inner, inner.param_groups, {}
                def step(self):
                    self.inner.step()
            o = Lookahead(sgd())
            o.zero_grad()
            weight = o.param_groups[0]["params"][0]
            weight.grad = torch.ones(1)
            o.step()
            o.load_state_dict(o.state_dict())
            weight, sorted(o.state_dict())"""
        ]
    },
    "sampler": {
        "1.6": [
            f"""
            class Backward(data.Sampler):
                def __init__(self, source):
                    super().__init__({argument})
                def __iter__(self):
                    return iter([1, 0])
            list(data.DataLoader([3, 4], sampler=Backward([3, 4])))"""
            for argument in ("source", "data_source=None")
        ]
    },
    "loader-arguments": {
        "1.13": [
            "list(data.DataLoader([3, 4], prefetch_factor=2))",
            """
            class Doubled(data.Subset):
                def __getitem__(self, index):
                    return 2 * super().__getitem__(index)
            part = Doubled([3, 4, 5], [2, 0])
            list(data.DataLoader(part, 2)), list(data.DataLoader(data.Subset(part, [1])))""",
        ]
    },
    "strict-types": {
        "1.6": _each("""
            filled(nn.LSTM(np.int64(3), np.int32(2), np.int64(1)))(x[None])[0]; bool(nn.Dropout().train(0).training)
            filled(nn.GRU(3, 2, 1, True, 1)).weight_ih_l0; nn.RNN(3, 2, bias=0).bias == 0
            filled(nn.Conv2d(1, 1, 2, padding=True))(x[None, None]); nn.utils.rnn.pad_sequence([x, A], 1)
            filled(nn.Conv2d(1, 1, 2, 1, True, padding_mode="reflect"))(x[None, None])
            filled(nn.ConvTranspose1d(2, 1, 2, 2, True, True))(x[None])""")
    },
    "padding-modes": {"1.3": ["filled(nn.Conv2d(1, 1, 2, padding=1, padding_mode='zero'))(x[None, None])"]},
    "conv-subclasses": {
        "1.0": ["nn.modules.conv._ConvNd(1, 2, (3,), (1,), (0,), (1,), False, (0,), 1, True).weight.shape"],
        "1.6": _each("""
            filled(nn.Conv2d(1, 1, 2))._conv_forward(x[None, None], wave(1, 1, 2, 2))
            nn.ConvTranspose2d(1, 1, 2, 2)._output_padding(x[None, None], (5, 6), (2, 2), (0, 0), (2, 2))"""),
    },
    "dropped-defaults": {
        "1.6": _each("torch.linspace(0, 1)[-3:]; torch.logspace(0, end=1).shape; torch.frobenius_norm(x)")
    },
    "renamed-keywords": {
        "1.1": ["torch.jit.ScriptModule(optimize=False).training"],
        "1.6": _each("""
            len(nn.ParameterList(parameters=[nn.Parameter(x)]).append(parameter=nn.Parameter(x)).extend(parameters=[]))
            filled(nn.AdaptiveLogSoftmaxWithLoss(3, 4, [2], 1))(input=x, target=torch.tensor([0, 3])).loss"""),
    },
    "profiler-use-cuda": {"1.13": ["torch.autograd.profiler.profile(use_cuda=False).enabled"]},
    "extension-paths": {
        "1.13": ["from torch.utils import cpp_extension as c\nc.library_paths(cuda=False) == c.library_paths()"]
    },
}
# Each of these is pickled on its release, and then run on the input, or given to the function.
_LAYERS = {
    "1.1": _each("""
        nn.AvgPool2d(2), [x[None]]; nn.AvgPool3d(1), [x[None, None]]; nn.CrossEntropyLoss(), [x, torch.tensor([0, 2])]
        nn.EmbeddingBag(3, 2), [m.long()]; nn.KLDivLoss(), [x, x.abs()]; nn.SmoothL1Loss(), [x, -x]
        nn.LSTM(3, 2, bidirectional=True), [x[None]]; nn.GRU(3, 2, bias=False), [x[None]]
        nn.Upsample(4), [x[None]]"""),
    "1.6": _each("""
        nn.ParameterList([nn.Parameter(x)]), list; nn.ParameterDict({"a": nn.Parameter(x)}), lambda d: list(d.items())
        nn.GELU(), [x]; nn.Hardswish(), [x]; nn.Hardsigmoid(), [x]
        nn.Transformer(2, 1, 1, 1, 2), [wave(3, 1, 2)] * 2"""),
}
_SCHEDULES = {
    "1.1": _each("""
        stepped(lrs.StepLR(sgd(), 2)), course; cyclic(3), course
        lrs.ReduceLROnPlateau(sgd(), "max", patience=1), lambda s: course(s, 1)
        lrs.ReduceLROnPlateau(sgd(), threshold=0.5), lambda s: [s.is_better(3, b) for b in (4, 7, s.best)]"""),
    "1.3": _each("""
        stepped(lrs.MultiStepLR(sgd(), [2, 4, 8])), course
        stepped(lrs.MultiStepLR(sgd(), [2, 5])).state_dict(), lambda d: course(loaded(lrs.MultiStepLR(sgd(), [2]), d))
        lrs.MultiStepLR(sgd(), [1, 2, 3]), lambda s: [rates(s, epoch) for epoch in (2, 1, 4)]"""),
    "1.6": _each("""
        cyclic(3).state_dict(), lambda state: (lambda s: (s.load_state_dict(state), rates(s)))(cyclic(0))
        stepped(lrs.CyclicLR(sgd(), 0.1, 1, 2, mode="exp_range", gamma=0.9)), course
        stepped(lrs.CyclicLR(sgd(), 0.1, 1, 2, scale_fn=abs)), course
        stepped(lrs.OneCycleLR(sgd(), 1, 25)), course"""),
}
PICKLED = {"pickled-layers": _LAYERS, "stored-schedulers": _SCHEDULES}
# These ran on torch 1.1, and no flag cures them.
NEED_AN_EDIT = {
    "write-after-relu": "x.requires_grad_().relu().add_(1).sum().backward()",
    "step-before-backward": """
        net = nn.Linear(3, 1)
        loss = net(x.requires_grad_()).sum()
        loss.backward(retain_graph=True)
        torch.optim.SGD(net.parameters(), 1).step()
        loss.backward()""",
    "write-to-a-functions-view": """
        class Reverse(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.view_as(x))
        Reverse.apply(x.requires_grad_() * 1).relu_()""",
    "overlapping-write": "x[0, :-1] = x[0, 1:]",
    "no-gradient": "x.grad = x * 1\ntorch.optim.SGD([x], 1).zero_grad()\nx.grad.data",
    "number-for-step": "x.grad = x * 1\no = torch.optim.Adam([x])\no.step()\no.state[x]['step'] = 0\no.step()",
    "labels-beyond-one": "F.binary_cross_entropy(x.sigmoid(), x + 1)",
    "ragged-batch": "list(data.DataLoader([[1], [1, 2]], 2))",
    "step-as-a-number": "x.grad = x * 1\no = torch.optim.Adam([x])\no.step()\n[0, 1, 2][o.state[x]['step'] % 3]",
    "several-devices": "torch.device('cuda:0,1')",
    "zero-margin": "nn.TripletMarginLoss(margin=0)(x, x, x)",
    "ordered-members": "nn.Sequential(nn.ReLU())._modules.move_to_end('0')",
    "write-to-an-expansion": "torch.zeros(1, 3).expand(2, 3).copy_(x)",
    "negative-deviation": "torch.distributions.Normal(x, -x.abs()).sample()",
    "floats-for-integers": "torch.LongTensor([np.float32(1.5)])",
    "own-group": "x.grad = x * 1\no = sgd()\no.param_groups = [dict(o.defaults, params=[x])]\n"
    "o.param_groups[0].pop('maximize', 0)\no.step()",
    "write-to-a-leaf": "x.requires_grad_().view(-1)[:2].mul_(2)",
}


class Case(NamedTuple):
    entry: str
    release: str
    code: str

    def __str__(self):
        return f"{self.entry}: {' '.join(self.code.split())[-60:]}"


CASES = [
    Case(entry, release, textwrap.dedent(code).strip())
    for entry, by_release in TABLE.items()
    for release, lines in by_release.items()
    for code in lines
]
PICKLES = [
    Case(entry, release, code)
    for entry, by_release in PICKLED.items()
    for release, lines in by_release.items()
    for code in lines
]


def evaluate(code):
    names, tree = {}, ast.parse(code)
    last = ast.Expression(tree.body.pop().value)
    exec(PRELUDE, names)
    exec(compile(tree, code, "exec"), names)
    return eval(compile(last, code, "eval"), names)


def plain(value):
    """A value as JSON has it. A tensor keeps its dtype and its shape."""
    if isinstance(value, torch.Tensor):
        numbers = [float(f"{each:.6g}") for each in value.detach().double().reshape(-1).tolist()]
        return {"tensor": f"{value.dtype} {tuple(value.shape)}", "values": numbers}
    return [plain(each) for each in value] if isinstance(value, (tuple, list)) else value


def outcome(run, *args):
    """What the call gives, and what it prints."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("ignore")
        value = plain(run(*args))
    return {"value": value, "printed": printed.getvalue()} if printed.getvalue() else {"value": value}


def run_pickled(case, text):
    options = {} if case.release == RELEASE else {"weights_only": False}
    loaded, use = torch.load(io.BytesIO(base64.b64decode(text)), **options), evaluate(case.code)[1]
    return use(loaded) if callable(use) else loaded(*use)


def record():
    old = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    new = {case.code: old[case.code] for case in CASES + PICKLES if case.code in old}
    new.update({case.code: outcome(evaluate, case.code) for case in CASES if case.release == RELEASE})
    for case in PICKLES:
        if case.release == RELEASE and case.code not in new:
            file = io.BytesIO()
            saved = evaluate(case.code)[0]
            torch.save(saved.eval() if isinstance(saved, torch.nn.Module) else saved, file)
            text = base64.b64encode(file.getvalue()).decode()
            new[case.code] = {"pickle": text, **outcome(run_pickled, case, text)}
    lines = [f"{json.dumps(code)}: {json.dumps(new[code])}" for code in sorted(new)]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
