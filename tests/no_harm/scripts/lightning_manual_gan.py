"""A GAN in the `pytorch_lightning` namespace, with manual optimization and toggled optimizers."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.utils.data import DataLoader


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.maker = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
        self.judge = nn.Sequential(nn.Linear(2, 8), nn.LeakyReLU(), nn.Linear(8, 1))

    def training_step(self, real):
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            self.toggle_optimizer(optimizer)
            fake = self.maker(torch.randn_like(real))
            loss = F.softplus(sign * (self.judge(fake) - self.judge(real))).mean()
            self.manual_backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
            print(loss.item())

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.maker, self.judge)]


seed()
model = Gan()
trainer = pl.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
trainer.fit(model, DataLoader(torch.randn(48, 2) + 1, 8))
digest(model, *trainer.optimizers)
