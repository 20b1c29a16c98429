"""Learn to undo a colour cast on a photograph whose black pixels break the textbook sRGB curve.

No fault is injected. The same model is trained unguarded, with the two usual workarounds, fixed by hand, and guarded.
"""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from skimage import data
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from gradguard import GradGuard

CAST = ((0.30, 0.12, 0.03), (0.06, 0.40, 0.08), (0.02, 0.08, 0.14))
SIZE = 256
CROP = 64
BATCH = 4
STEPS = 300
KNEE = 0.0031308  # where the sRGB curve turns from a line into a power
BY_HAND = "fixed by hand"
GUARDED = "GradGuard"

Curve = Callable[[Tensor], Tensor]


def to_srgb(x: Tensor) -> Tensor:
    return torch.where(x <= KNEE, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055)


def to_srgb_by_hand(x: Tensor) -> Tensor:
    """The same curve, with the dark pixels kept out of the power, whose slope is not finite at or below 0."""
    bright = torch.where(x <= KNEE, 1.0, x)
    return torch.where(x <= KNEE, 12.92 * x, 1.055 * bright ** (1 / 2.4) - 0.055)


def to_linear(x: Tensor) -> Tensor:
    return torch.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)


class ColourCorrection(L.LightningModule):
    """Learns a 3 x 3 mix of the linear channels, from the identity on, and shows the result through `curve`."""

    def __init__(self, curve: Curve) -> None:
        super().__init__()
        self.curve = curve
        self.mix = nn.Conv2d(3, 3, 1, bias=False)
        nn.init.dirac_(self.mix.weight)

    def forward(self, linear: Tensor) -> Tensor:
        return self.curve(self.mix(linear))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        cast, photo = batch
        return F.mse_loss(self(cast), photo)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.05)


class SkipBadSteps(L.Callback):
    """One usual workaround: drop all gradients if any is not finite."""

    def on_after_backward(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if not all(weight.grad is None or weight.grad.isfinite().all() for weight in module.parameters()):
            module.zero_grad()


class ZeroBadGradients(L.Callback):
    """The other usual workaround: set each non-finite element of a gradient to 0."""

    def on_after_backward(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        for parameter in module.parameters():
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Arm:
    """The result of one way to train."""

    weights: Tensor
    image: Tensor
    psnr: float


def photograph() -> tuple[Tensor, Tensor]:
    """The linear image with its cast, and the sRGB original. The photograph is NASA's, in the public domain."""
    pixels = torch.from_numpy(data.astronaut().copy()).permute(2, 0, 1) / 255
    photo = F.interpolate(pixels[None], size=SIZE, mode="area")[0]
    return torch.einsum("oc,chw->ohw", torch.tensor(CAST), to_linear(photo)), photo


def train(curve: Curve, callbacks: list[L.Callback], log_dir: Path) -> Arm:
    """Train a new model, on the same crops in every arm, and score it on the whole photograph."""
    cast, photo = photograph()
    corners = torch.randint(SIZE - CROP + 1, (STEPS * BATCH, 2), generator=torch.Generator().manual_seed(0)).tolist()
    crops = [torch.stack([image[:, y : y + CROP, x : x + CROP] for y, x in corners]) for image in (cast, photo)]
    model = ColourCorrection(curve)
    L.Trainer(
        callbacks=callbacks,
        accelerator="cpu",
        max_epochs=1,
        default_root_dir=log_dir,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    ).fit(model, DataLoader(TensorDataset(*crops), batch_size=BATCH))
    with torch.no_grad():
        image = model(cast).clamp(0, 1)
    return Arm(model.mix.weight.detach(), image, -10 * float(F.mse_loss(image, photo).log10()))


def train_all_arms(log_dir: Path) -> dict[str, Arm]:
    return {
        "unguarded": train(to_srgb, [], log_dir),
        "skip bad steps": train(to_srgb, [SkipBadSteps()], log_dir),
        "nan_to_num": train(to_srgb, [ZeroBadGradients()], log_dir),
        BY_HAND: train(to_srgb_by_hand, [], log_dir),
        GUARDED: train(to_srgb, [GradGuard()], log_dir),
    }


def save_picture(arms: dict[str, Arm], path: Path) -> None:
    """Save the input and each arm's image side by side, with captions."""
    panels = {"input": to_srgb(photograph()[0])}
    panels |= {f"{name}: {_decibels(arm.psnr)}": arm.image for name, arm in arms.items()}
    gap = 6
    caption = 32
    sheet = Image.new("RGB", (len(panels) * (SIZE + gap) - gap, SIZE + caption), "white")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(20)
    for column, (title, image) in enumerate(panels.items()):
        left = column * (SIZE + gap)
        pixels = (image.nan_to_num(0.0) * 255).round().byte().permute(1, 2, 0).numpy()
        sheet.paste(Image.fromarray(pixels), (left, 0))
        pen.text((left + SIZE / 2, SIZE + caption / 2), title, fill="black", font=font, anchor="mm")
    sheet.save(path)


def run(log_dir: Path) -> int:
    """Train every arm, print how they compare, and save the picture. Returns the exit status."""
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    print(f"Undoing a colour cast five ways, {STEPS} steps each.\n", flush=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        arms = train_all_arms(log_dir)

    print(f"\n{'arm':<16}{'PSNR':>9}   largest weight difference from the fix by hand")
    for name, arm in arms.items():
        difference = float((arm.weights - arms[BY_HAND].weights).abs().max())
        print(f"{name:<16}{_decibels(arm.psnr):>9}   {difference:.2g}")
    picture = log_dir / "demo.png"
    save_picture(arms, picture)
    print(f"\nPicture: {picture}\nTensorBoard: tensorboard --logdir {log_dir}")
    return 0


def _decibels(psnr: float) -> str:
    return "NaN" if math.isnan(psnr) else f"{psnr:.1f} dB"
