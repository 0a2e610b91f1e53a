"""An ordinary apex script: a small model learns to reconstruct a sound. Only the two ampshim lines are new.

python examples/train_audio.py [sound.wav] [--opt-level O1]
"""

import argparse
import math
import wave

import torch
from torch import nn

import ampshim

ampshim.install()

from apex import amp  # noqa: E402

CLIP = 256
BATCH = 8


class Autoencoder(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.encode = nn.Sequential(nn.Conv1d(1, width, 16, stride=16), nn.BatchNorm1d(width), nn.ReLU())
        self.mix = nn.utils.spectral_norm(nn.Linear(width, width))
        self.gru = nn.GRU(width, width, batch_first=True)
        self.decode = nn.Linear(width, 16)

    def forward(self, clips):
        frames = self.mix(self.encode(clips.unsqueeze(1)).transpose(1, 2))
        self.gru.flatten_parameters()
        states, _ = self.gru(frames)
        scores = torch.einsum("bic,bjc->bij", states, states) / math.sqrt(states.shape[-1])
        context = torch.einsum("bij,bjc->bic", nn.functional.softmax(scores, dim=-1), states)
        output = self.decode(frames + context).flatten(1)
        return (spectrum(output) - spectrum(clips)).abs().mean()


def spectrum(clips):
    window = torch.hann_window(64, dtype=clips.dtype, device=clips.device)
    return torch.stft(clips, 64, window=window, return_complex=True).abs()


def make_sound():
    time = torch.arange(16000) / 16000
    return sum(torch.sin(2 * math.pi * pitch * time) / rank for rank, pitch in enumerate((440, 880, 1320), 1))


def read_wav(path):
    """Whole-number PCM of any width, mixed down to one channel."""
    with wave.open(path) as file:
        width, channels, data = file.getsampwidth(), file.getnchannels(), file.readframes(1_000_000)
    if len(data) < CLIP * width * channels:
        raise ValueError(f"it has fewer than {CLIP} samples")
    digits = torch.tensor(list(data[: len(data) - len(data) % (width * channels)])).view(-1, channels, width)
    samples = (digits * 256 ** torch.arange(width)).sum(-1)
    half = 256**width // 2
    # 8-bit samples are unsigned. Wider ones are two's complement.
    samples = samples - half if width == 1 else (samples + half) % (2 * half) - half
    sound = samples.float().mean(1)
    if not sound.any():
        raise ValueError("it is silent")
    return sound


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wav", nargs="?", help="a PCM WAV file (default: a chord)")
    parser.add_argument("--opt-level", default="O1")
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    try:
        sound = read_wav(args.wav) if args.wav else make_sound()
    except (OSError, EOFError, ValueError, wave.Error) as error:
        cure = "It must be a PCM WAV file: `sox IN -t wavpcm -b 16 OUT.wav` makes one"
        parser.error(f"cannot use {args.wav}: {str(error) or 'it is cut short'}. {cure}")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    clips = (sound / sound.abs().max()).to(device).unfold(0, CLIP, 16)
    model = Autoencoder().to(device)
    # The default eps, 1e-8, is 0 in fp16, and O3 has no fp32 masters.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-3)
    model, optimizer = amp.initialize(model, optimizer, opt_level=args.opt_level)

    # The same clips before and after, from all over the sound.
    sample = clips[:: max(1, len(clips) // 64)]
    before = model(sample).item()
    for step in range(args.steps):
        loss = model(clips[torch.randint(len(clips), (BATCH,))])
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()
        if step % 25 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")
    print(f"{args.opt_level} on {device}: loss {before:.4f} -> {model(sample).item():.4f}")


if __name__ == "__main__":
    main()
