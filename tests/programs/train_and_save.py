"""Train a small network through a forced overflow, and save where it ended.

python -m tests.programs.train_and_save ENGINE FOLDER [RESUME_FROM_ENGINE]
"""

import copy
import itertools
import sys
from pathlib import Path

import torch
from torch import nn

from ampshim.core.base.compat import TORCH
from tests.support import engines

STEPS, OVERFLOW_AT, SAVE_AT = 12, 7, 5


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 8), nn.Linear(8, 4)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), 2)

    def forward(self, images):
        return self.head(self.encoder(self.embed(images.flatten(1, 2).transpose(0, 1))).mean(0))


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.second, self.head = nn.Conv2d(4, 4, 3, padding=1), nn.Linear(256, 4)

    def forward(self, images):
        hidden = self.first(images)
        return self.head((hidden + self.second(hidden)).flatten(1))


def train(amp, kind, level, checkpoint):
    torch.manual_seed(0)
    model = kind().to(engines.DEVICE)
    batches = [(torch.randn(4, 3, 8, 8), torch.randint(4, (4,))) for _ in range(2 * STEPS)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=0.01)
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, verbosity=0, max_loss_scale=2.0**10)
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        optimizer.zero_grad()  # stock apex needs this before a load, to make its masters
        optimizer.load_state_dict(checkpoint["optimizer"])
        amp.load_state_dict(checkpoint["amp"])
    result = {"scales": []}
    for step in range(SAVE_AT if checkpoint else 0, STEPS):
        if step == SAVE_AT:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "amp": amp.state_dict()}
            result["checkpoint"] = copy.deepcopy(state)
        optimizer.zero_grad()
        for images, labels in batches[2 * step : 2 * step + 2]:
            loss = nn.functional.cross_entropy(model(images.to(engines.DEVICE)), labels.to(engines.DEVICE))
            with amp.scale_loss(loss * (1e9 if step in (1, OVERFLOW_AT) else 1), optimizer) as scaled:
                scaled.backward()
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 2.0)
        optimizer.step()
        result["scales"].append(amp.state_dict()["loss_scaler0"])
    result["weights"] = torch.cat([param.detach().flatten() for param in amp.master_params(optimizer)]).cpu()
    return result


def main(engine, folder, resume_from=None):
    torch.backends.cudnn.deterministic = True
    amp = engines.start(engine)
    earlier = resume_from and torch.load(
        Path(folder, f"{resume_from}.pt"), **({"weights_only": False} if TORCH >= (1, 13) else {})
    )
    results = {}
    # O2 first: stock apex cannot switch O1's casts off again.
    for level, kind in itertools.product(("O2", "O1"), (Convolutional, Transformer)):
        name = f"{kind.__name__} {level}"
        results[name] = train(amp, kind, level, earlier and earlier[name]["checkpoint"])
    torch.save(results, Path(folder, f"{engine}{'-resumed' if resume_from else ''}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
