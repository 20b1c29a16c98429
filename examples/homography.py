"""Fit a homography to a photograph through kornia 0.1.4, whose perspective divide is `where(|z| > eps, 1 / z, 1)`.

When the horizon passes exactly through a pixel, z is 0 there and every gradient is NaN. The line is not ours to edit.
From START that happens in mid-run, at a step that depends on the machine's rounding. ON_THE_HORIZON fails at once.

    pip install --no-deps --target .deps/kornia kornia==0.1.4
    PYTHONPATH=.deps/kornia python examples/homography.py
"""

import kornia
import lightning as L
import torch
import torch.nn.functional as F
from skimage import data, transform
from torch import nn
from torch.utils.data import DataLoader

from gradguard import GradGuard

SIZE = 160
START = [[0.0415, 1.2731, -1.1731], [-0.9094, 0.5072, 0.4272], [0.0762, 1.3981, 1.0646]]
ON_THE_HORIZON = [[1, 0, 0], [0, 1, 0], [0, 1, 1]]


class Alignment(L.LightningModule):
    def __init__(self, start=START):
        super().__init__()
        self.homography = nn.Parameter(torch.tensor([start], dtype=torch.float32))
        self.warper = kornia.HomographyWarper(SIZE, SIZE)

    def training_step(self, photo, batch_idx):
        loss = F.l1_loss(self.warper(photo, self.homography), photo)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def photographs(steps):
    grey = transform.resize(data.astronaut().mean(-1) / 255, (SIZE, SIZE))
    return DataLoader([torch.from_numpy(grey).float()[None]] * steps)


if __name__ == "__main__":
    trainer = L.Trainer(callbacks=[GradGuard()], max_epochs=1, enable_checkpointing=False)
    trainer.fit(Alignment(), photographs(steps=200))
