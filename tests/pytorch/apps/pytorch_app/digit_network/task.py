import functools

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

HELD_OUT = 300


def network():
    return nn.Sequential(nn.Conv2d(1, 6, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6 * 6 * 6, 10))


@functools.cache
def digits():
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 8 - 1).float().reshape(-1, 1, 8, 8), torch.tensor(labels)


def share(node, nodes):
    return TensorDataset(*(each[HELD_OUT + node :: nodes] for each in digits()))


@torch.no_grad()
def scores(model, images, labels):
    logits = model(images)
    right = logits.argmax(1) == labels
    return nn.functional.cross_entropy(logits, labels).item(), right.float().mean().item()
