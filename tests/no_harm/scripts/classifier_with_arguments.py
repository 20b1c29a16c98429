"""A pytorch/examples-style classifier: argparse, a shuffled loader, a step schedule and a test pass."""

import argparse

import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    print(parser.prog, options)
    seed()
    images, labels = torch.randn(30, 1, 6, 6), torch.randint(3, (30,))
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout2d(), nn.Flatten(), nn.Linear(16, 3)
    )
    optimizer = torch.optim.Adadelta(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(options.epochs):
        model.train()
        for x, y in DataLoader(TensorDataset(images, labels), 8, shuffle=True):
            optimizer.zero_grad()
            loss = F.nll_loss(model(x).log_softmax(1), y)
            loss.backward()
            optimizer.step()
            print(loss.item())
        scheduler.step()
        with torch.inference_mode():
            print("right", (model.eval()(images).argmax(1) == labels).sum().item())
    digest(model, optimizer, scheduler)


if __name__ == "__main__":
    main()
