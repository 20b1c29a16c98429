"""A variational autoencoder under Lightning Fabric in bf16-mixed."""

import torch
import torch.nn.functional as F
from _shared import digest, seed
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader

seed()
fabric = Fabric(accelerator="cpu", devices=1, precision="bf16-mixed")
encoder, decoder = nn.Linear(6, 4), nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 6))
optimizer = fabric.setup_optimizers(torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 0.01))
encoder, decoder = fabric.setup_module(encoder), fabric.setup_module(decoder)
for x in fabric.setup_dataloaders(DataLoader(torch.rand(56, 6), 4, shuffle=True)):
    mean, spread = encoder(x).chunk(2, dim=1)
    posterior = torch.distributions.Normal(mean, F.softplus(spread))
    penalty = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).mean()
    loss = F.binary_cross_entropy(decoder(posterior.rsample()).sigmoid(), x) + penalty
    optimizer.zero_grad()
    fabric.backward(loss)
    optimizer.step()
    print(loss.item())
digest(encoder, decoder, optimizer)
