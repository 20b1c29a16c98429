"""A Wasserstein GAN: two critic steps for each generator step, a gradient penalty and toggled weights."""

import torch
from _shared import digest, seed
from torch import nn

seed()
generator = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 8)), nn.LeakyReLU(0.2), nn.Dropout(0.1), nn.Linear(8, 1))
for_generator = torch.optim.Adam(generator.parameters(), 0.01, betas=(0.0, 0.9))
for_critic = torch.optim.RMSprop(critic.parameters(), 0.01)
for _ in range(12):
    critic.requires_grad_(True)
    for _ in range(2):
        real, fake = torch.randn(8, 2) + 2, generator(torch.randn(8, 3)).detach()
        between = real.lerp(fake, torch.rand(8, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        critic_loss = critic(fake).mean() - critic(real).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()
        critic.zero_grad()
        critic_loss.backward()
        for_critic.step()
    critic.requires_grad_(False)
    generator.zero_grad()
    generator_loss = -critic(generator(torch.randn(8, 3))).mean()
    generator_loss.backward()
    for_generator.step()
    print(critic_loss.item(), generator_loss.item())
digest(generator, critic, for_generator, for_critic)
