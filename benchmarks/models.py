"""The models that are timed. Each is built from a seed, so every arm trains the same one."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, ContextManager, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Shape(NamedTuple):
    width: int
    depth: int
    batch: int
    length: int = 1


@dataclass(frozen=True)
class Setting:
    shape: Shape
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


def _stack(depth: int, block: Callable[[], list[nn.Module]]) -> nn.Sequential:
    return nn.Sequential(*[layer for _ in range(depth) for layer in block()])


class Mlp(Task):
    def __init__(self, setting: Setting, fused: bool = False) -> None:
        super().__init__(setting)
        width, depth, batch, _ = setting.shape
        self.net = _stack(depth, lambda: [nn.Linear(width, width), nn.ReLU()])
        self.batch, self.fused = (torch.randn(batch, width), torch.randn(batch, width)), fused

    def forward(self, data: Tensor, target: Tensor) -> Tensor:
        return _mse(self.net(data), target)


class Conv(Task):
    """A generative model of conv1d, batch norm and linear layers."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        width, depth, batch, length = setting.shape
        self.convs = _stack(depth, lambda: [nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width), nn.ReLU()])
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.batch = (torch.randn(batch, width, length),)

    def forward(self, data: Tensor) -> Tensor:
        return _mse(self.head(self.convs(data).transpose(1, 2)), data.transpose(1, 2))


class Stft(Task):
    """A vocoder that turns each frame into samples, with a loss on their spectrum."""

    # This is 25 ms at 16 kHz. It is no power of two, so cuFFT refuses it in fp16.
    WINDOW = 400

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        width, depth, batch, length = setting.shape
        self.net = _stack(depth, lambda: [nn.Linear(width, width), nn.Tanh()])
        self.batch = torch.randn(batch, length, width), torch.randn(batch, length * width)

    def forward(self, frames: Tensor, wave: Tensor) -> Tensor:
        def spectrum(signal: Tensor) -> Tensor:
            window = torch.hann_window(self.WINDOW, dtype=signal.dtype, device=signal.device)
            return torch.stft(signal, self.WINDOW, self.WINDOW // 2, window=window, return_complex=True).abs()

        return F.l1_loss(self.delicate(spectrum, self.net(frames).flatten(1)), self.delicate(spectrum, wave))


class Gan(Task):
    """Its critic has spectral norm, which calls `dot`."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        (width, depth, batch, _), norm = setting.shape, nn.utils.parametrizations.spectral_norm
        self.generator = _stack(depth - 1, lambda: [nn.Linear(width, width), nn.ReLU()])
        self.generator.append(nn.Linear(width, width))
        self.critic = _stack(depth - 1, lambda: [norm(nn.Linear(width, width)), nn.LeakyReLU()])
        self.critic.append(norm(nn.Linear(width, 8)))
        self.batch = torch.randn(batch, width), torch.randn(batch, width)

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
        (width, depth, batch, length), self.wide_scores = setting.shape, wide_scores
        self.projections = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(depth))
        self.outs = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.batch = torch.randn(batch, length, width), torch.randn(batch, length, width)

    def forward(self, data: Tensor, target: Tensor) -> Tensor:
        for project, out in zip(self.projections, self.outs):
            data = data + out(self._attend(*project(data).chunk(3, dim=-1)))
        return _mse(data, target)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scale = query.shape[-1] ** -0.5
        if self.wide_scores:
            with self.setting.fp32():
                scores = query.float() @ key.float().transpose(1, 2)
            return F.softmax(scores * scale, dim=-1).to(value.dtype) @ value
        weights = F.softmax(torch.einsum("bic,bjc->bij", query, key).float() * scale, dim=-1)
        return self.delicate(functools.partial(torch.einsum, "bij,bjc->bic"), weights, value)


class Gru(Task):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        width, depth, batch, length = setting.shape
        self.front, self.gru = nn.Linear(width, width), nn.GRU(width, width, num_layers=depth)
        self.batch = (torch.randn(length, batch, width),)

    def forward(self, frames: Tensor) -> Tensor:
        return _mse(self.delicate(lambda hidden: self.gru(hidden)[0], self.front(frames)), frames)


class Transformer(Task):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        width, depth, batch, length = setting.shape
        layer = nn.TransformerEncoderLayer(width, max(2, width // 64), 4 * width, dropout=0.0, batch_first=True)
        self.net = nn.TransformerEncoder(layer, depth)
        self.batch = torch.randn(batch, length, width), torch.randn(batch, length, width)

    def forward(self, data: Tensor, target: Tensor) -> Tensor:
        return _mse(self.net(data), target)


class Decoder(Task):
    """A Python loop over LSTM cells and attention, as in Tacotron. It uses each weight once for every frame."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        width, depth, batch, length = setting.shape
        self.cells = nn.ModuleList(nn.LSTMCell(width, width) for _ in range(depth))
        self.query, self.out = nn.Linear(width, width), nn.Linear(2 * width, width)
        self.batch = torch.randn(batch, length, width), torch.randn(length + 1, batch, width)

    def forward(self, encoded: Tensor, frames: Tensor) -> Tensor:
        states: list[tuple[Tensor, Tensor] | None] = [None] * len(self.cells)
        outputs = []
        for hidden in frames[:-1]:
            for index, cell in enumerate(self.cells):
                states[index] = state = cell(hidden, states[index])
                hidden = state[0]
            scores = torch.bmm(self.query(hidden).unsqueeze(1), encoded.transpose(1, 2))
            context = torch.bmm(F.softmax(scores, dim=-1), encoded).squeeze(1)
            outputs.append(self.out(torch.cat([hidden, context], dim=1)))
        return _mse(torch.stack(outputs), frames[1:])
