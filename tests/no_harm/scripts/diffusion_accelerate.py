"""A diffusers-style denoiser under Accelerate, with accumulation, clipping and a saved state."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

seed()
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(3, 16), nn.SiLU(), nn.Linear(16, 2))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1)
loader = DataLoader(torch.randn(108, 2), 4, shuffle=True)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
signal = torch.linspace(0.99, 0.8, 20).cumprod(0)
for clean in loader:
    with accelerator.accumulate(model):
        noise, time = torch.randn_like(clean), torch.randint(20, (len(clean), 1))
        noisy = signal[time].sqrt() * clean + (1 - signal[time]).sqrt() * noise
        loss = F.mse_loss(model(torch.cat([noisy, time / 20], 1)), noise)
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    print(loss.item())
accelerator.save_state("state")
digest(model, optimizer, scheduler)
