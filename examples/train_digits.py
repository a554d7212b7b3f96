"""Train a small CNN on scikit-learn's digits twice: through dnnlpy.torch, and in plain PyTorch."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import dnnlpy.torch as dt

TRAINING_IMAGES, BATCH = 1500, 50
Operator = Callable[..., Any]


class Classifier(nn.Module):
    def __init__(self, conv: Operator, max_pool: Operator, avg_pool: Operator) -> None:
        super().__init__()
        torch.manual_seed(0)  # Both classifiers start from the same weights.
        self.conv, self.max_pool, self.avg_pool = conv, max_pool, avg_pool
        self.first, self.second = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3)
        self.head = nn.Linear(32 * 2 * 2, 10)

    def forward(self, x: Tensor) -> Any:
        x = self.max_pool(self.conv(x, self.first.weight, self.first.bias, padding=1).relu(), 2)
        x = self.avg_pool(self.conv(x, self.second.weight, self.second.bias, padding=1).relu(), 2)
        return self.head(x.flatten(1))


def train_epoch(
    model: Classifier, optimiser: torch.optim.Optimizer, images: Tensor, labels: Tensor
) -> float:
    """Returns the mean loss."""
    total = 0.0
    for x, y in zip(torch.split(images, BATCH), torch.split(labels, BATCH), strict=True):
        optimiser.zero_grad()
        loss: Any = F.cross_entropy(model(x), y)
        loss.backward()
        optimiser.step()
        total += loss.item() * len(x)
    return total / len(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    epochs = parser.parse_args().epochs

    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
    seen, unseen = order[:TRAINING_IMAGES], order[TRAINING_IMAGES:]
    models = [
        Classifier(dt.conv, dt.max_pool, dt.avg_pool),
        Classifier(F.conv2d, F.max_pool2d, F.avg_pool2d),
    ]
    optimisers = [torch.optim.SGD(model.parameters(), 0.05, momentum=0.9) for model in models]

    print(f"{'':16}{'dnnlpy':>9}{'PyTorch':>9}")
    for epoch in range(1, epochs + 1):
        ours, theirs = (
            train_epoch(model, optimiser, images[seen], labels[seen])
            for model, optimiser in zip(models, optimisers, strict=True)
        )
        print(f"{f'Loss, epoch {epoch}':16}{ours:9.5f}{theirs:9.5f}")
    with torch.no_grad():
        ours, theirs = (
            (model(images[unseen]).argmax(1) == labels[unseen]).float().mean() for model in models
        )
    print(f"{'Test accuracy':16}{ours:9.1%}{theirs:9.1%}")


if __name__ == "__main__":
    main()
