"""Train a small depth network on a real stereo pair whose labels are infinite where the scanner saw nothing.

The loss masks those pixels, but only after squaring, so their gradient is 0 * inf.
The data is from the Middlebury 2014 stereo set, as shipped with scikit-image.

    python examples/stereo_depth.py
"""

import lightning as L
import torch
from skimage import data
from torch import nn
from torch.utils.data import DataLoader

from gradguard import GradGuard


class DepthNetwork(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Conv2d(6, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=2, dilation=2),
            nn.ReLU(),
            nn.Conv2d(16, 1, 3, padding=1),
        )

    def loss(self, predicted, disparity):
        return ((predicted - disparity) ** 2)[disparity.isfinite()].mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.net(batch["pair"])[:, 0], batch["disparity"])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def crops(steps, size=48):
    left, right, disparity = (torch.from_numpy(each.copy()) for each in data.stereo_motorcycle())
    pair = torch.cat([left, right], -1).permute(2, 0, 1) / 255
    corners = torch.rand(4 * steps, 2, generator=torch.Generator().manual_seed(0))
    corners = (corners * (torch.tensor(disparity.shape) - size)).long().tolist()
    windows = [(slice(y, y + size), slice(x, x + size)) for y, x in corners]
    return DataLoader([{"pair": pair[:, y, x], "disparity": disparity[y, x] / 60} for y, x in windows], batch_size=4)


if __name__ == "__main__":
    trainer = L.Trainer(callbacks=[GradGuard()], max_epochs=1, enable_checkpointing=False)
    trainer.fit(DepthNetwork(), crops(steps=200))
