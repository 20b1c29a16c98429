"""A LightningModule with accumulation, clipping, validation, logged means and a checkpoint."""

import lightning as L
import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.1), nn.Linear(3, 4))

    def training_step(self, x):
        loss = F.mse_loss(self.net(x), x)
        self.log("train", loss, on_epoch=True)
        print(loss.item())
        return loss

    def validation_step(self, x):
        self.log("validation", F.mse_loss(self.net(x), x))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)]


seed()
model = Autoencoder()
trainer = L.Trainer(
    accelerator="cpu",
    max_epochs=3,
    accumulate_grad_batches=2,
    gradient_clip_val=0.5,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model, DataLoader(torch.randn(36, 4), 4, shuffle=True), DataLoader(torch.randn(8, 4), 4))
print(trainer.callback_metrics["train_epoch"].item(), trainer.callback_metrics["validation"].item())
digest(model, *trainer.optimizers)
