"""The models that are timed. Each is built from a seed, so every arm trains the same one."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, ContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Setting:
    # Multiplies widths and batches: 1 for a quick run, 2 on a CPU, 16 on a GPU.
    size: int
    # This arm's way to run a part in fp32.
    fp32: Callable[[], ContextManager[Any]]
    # Keep the part that stock apex fails on in fp32, by hand.
    workaround: bool


class Task(nn.Module):
    """A model whose forward returns its loss, given the batch."""

    batch: tuple[Tensor, ...]
    lr = 0.01
    fused = False

    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.setting = setting

    def parts(self) -> list[nn.Module]:
        """One for each optimizer. With several, forward takes the number of the one whose turn it is."""
        return [self]

    def delicate(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        if not self.setting.workaround:
            return function(*tensors)
        with self.setting.fp32():
            return function(*[tensor.float() for tensor in tensors])


def _mse(output: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(output.float(), target.float())


class Mlp(Task):
    """Launch-bound at any size: what is measured is the library's own cost."""

    def __init__(self, setting: Setting, depth: int = 20, fused: bool = False) -> None:
        super().__init__(setting)
        self.net = nn.Sequential(*[layer for _ in range(depth) for layer in (nn.Linear(16, 16), nn.ReLU())])
        self.batch, self.fused = (torch.randn(8, 16), torch.randn(8, 16)), fused

    def forward(self, data: Tensor, target: Tensor) -> Tensor:
        return _mse(self.net(data), target)


class Conv(Task):
    """A generative model of conv1d, batch norm and linear layers."""

    def __init__(self, setting: Setting, aligned: bool, large: bool) -> None:
        super().__init__(setting)
        width, batch = 16 * setting.size - (0 if aligned else 3), 8 * setting.size if large else 8
        blocks = [(nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(4)]
        self.convs = nn.Sequential(*[layer for block in blocks for layer in block])
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.batch = (torch.randn(batch, width, 8 * setting.size),)

    def forward(self, data: Tensor) -> Tensor:
        return _mse(self.head(self.convs(data).transpose(1, 2)), data.transpose(1, 2))


class Stft(Task):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        width = 16 * setting.size
        self.net = nn.Sequential(nn.Linear(width, 4 * width), nn.Tanh(), nn.Linear(4 * width, 16 * width))
        self.batch = torch.randn(4 * setting.size, width), torch.randn(4 * setting.size, 16 * width)

    def forward(self, code: Tensor, wave: Tensor) -> Tensor:
        def spectrum(signal: Tensor) -> Tensor:
            window = torch.hann_window(48, dtype=signal.dtype, device=signal.device)
            return torch.stft(signal, 48, window=window, return_complex=True).abs()

        return F.l1_loss(self.delicate(spectrum, self.net(code)), self.delicate(spectrum, wave))


class Gan(Task):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        width, norm = 32 * setting.size, nn.utils.parametrizations.spectral_norm
        self.generator = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.critic = nn.Sequential(norm(nn.Linear(width, width)), nn.LeakyReLU(), norm(nn.Linear(width, 8)))
        self.batch = torch.randn(16 * setting.size, width), torch.randn(16 * setting.size, width)

    def parts(self) -> list[nn.Module]:
        return [self.critic, self.generator]

    def forward(self, noise: Tensor, real: Tensor, turn: int) -> Tensor:
        fake = self.generator(noise)
        if turn == 1:
            return F.softplus(-self.delicate(self.critic, fake).float()).mean()
        on_fake, on_real = self.delicate(self.critic, torch.cat([fake.detach(), real])).float().chunk(2)
        return F.softplus(on_fake).mean() + F.softplus(-on_real).mean()


class Attention(Task):
    """With `wide_scores`, it is the workload of the fp32 region, and its scores are kept in fp32 on purpose."""

    def __init__(self, setting: Setting, wide_scores: bool = False) -> None:
        super().__init__(setting)
        width, self.wide_scores = 16 * setting.size, wide_scores
        self.project, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.batch = (torch.randn(2 * setting.size, 16 * setting.size, width),)

    def forward(self, data: Tensor) -> Tensor:
        query, key, value = self.project(data).chunk(3, dim=-1)
        if self.wide_scores:
            with self.setting.fp32():
                scores = query.float() @ key.float().transpose(1, 2)
            mixed = F.softmax(scores / data.shape[-1] ** 0.5, dim=-1).to(value.dtype) @ value
        else:
            weights = F.softmax(torch.einsum("bic,bjc->bij", query, key).float() / data.shape[-1] ** 0.5, dim=-1)
            mixed = self.delicate(functools.partial(torch.einsum, "bij,bjc->bic"), weights, value)
        return _mse(self.out(mixed), data)


class Gru(Task):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        width = 16 * setting.size
        self.front, self.gru = nn.Linear(width, width), nn.GRU(width, width, num_layers=2)
        self.batch = (torch.randn(4 * setting.size, 8 * setting.size, width),)

    def forward(self, frames: Tensor) -> Tensor:
        return _mse(self.delicate(lambda hidden: self.gru(hidden)[0], self.front(frames)), frames)


class Transformer(Task):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        width = 32 * setting.size
        layer = nn.TransformerEncoderLayer(width, max(2, width // 64), 4 * width, dropout=0.0, batch_first=True)
        self.net = nn.TransformerEncoder(layer, 2 if setting.size < 16 else 6)
        self.batch = tuple(torch.randn(2 * setting.size, 16 * setting.size, width) for _ in range(2))

    def forward(self, data: Tensor, target: Tensor) -> Tensor:
        return _mse(self.net(data), target)


WORKLOADS: dict[str, Callable[[Setting], Task]] = {
    "mlp": Mlp,
    "mlp-deep": functools.partial(Mlp, depth=200),
    "mlp-fused": functools.partial(Mlp, fused=True),
    "conv-aligned-small": functools.partial(Conv, aligned=True, large=False),
    "conv-aligned-large": functools.partial(Conv, aligned=True, large=True),
    "conv-unaligned-small": functools.partial(Conv, aligned=False, large=False),
    "conv-unaligned-large": functools.partial(Conv, aligned=False, large=True),
    "stft-loss": Stft,
    "spectral-gan": Gan,
    "einsum-attention": Attention,
    "gru": Gru,
    "fp32-region": functools.partial(Attention, wide_scores=True),
    "transformer": Transformer,
}
# For fp32-region, and for the others too, the fp32 arm is the workaround of leaving the whole model in fp32.
HAVE_WORKAROUNDS = ("stft-loss", "spectral-gan", "einsum-attention", "gru")
