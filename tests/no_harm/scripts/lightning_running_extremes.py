"""A LightningModule with a torchmetrics minimum, and a peak in a buffer that each epoch resets to -inf."""

import lightning as L
import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MinMetric


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.lowest = nn.Linear(4, 1), MinMetric()
        self.register_buffer("peak", torch.tensor(-torch.inf))

    def training_step(self, x, index):
        loss = F.mse_loss(self.net(x), x[:, :1])
        self.lowest.update(loss.detach())
        if index >= 2:
            self.peak = self.peak.maximum(loss.detach())
        print(loss.item())
        return loss

    def on_train_epoch_end(self):
        print("range", self.lowest.compute().item(), self.peak.item())
        self.lowest.reset()
        self.peak.fill_(-torch.inf)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


seed()
model = Regressor()
trainer = L.Trainer(accelerator="cpu", max_epochs=3, enable_progress_bar=False, enable_model_summary=False)
trainer.fit(model, DataLoader(torch.randn(40, 4), 8))
digest(model, *trainer.optimizers)
