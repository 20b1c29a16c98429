"""A CleanRL-style PPO update: a rollout, illegal actions masked with -inf, shuffled minibatches and a KL stop."""

import numpy as np
import torch
import torch.nn.functional as F
from _shared import digest, seed
from torch import nn
from torch.distributions import Categorical

seed()
agent = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))
optimizer = torch.optim.Adam(agent.parameters(), 0.003, eps=1e-5)


def act(states):
    logits, value = agent(states).split([3, 1], dim=1)
    illegal = (states[:, :1] > 0) & (torch.arange(3) == 2)
    return Categorical(logits=logits.masked_fill(illegal, -torch.inf)), value[:, 0]


for _ in range(4):
    with torch.no_grad():
        states = torch.randn(24, 4)
        policy, baseline = act(states)
        actions = policy.sample()
        before, rewards = policy.log_prob(actions), (actions == 1).float()
    for _ in range(2):
        for rows in np.random.permutation(24).reshape(3, 8):
            policy, value = act(states[rows])
            change, advantage = policy.log_prob(actions[rows]) - before[rows], (rewards - baseline)[rows]
            gain = torch.minimum(change.exp() * advantage, change.exp().clamp(0.8, 1.2) * advantage)
            loss = F.mse_loss(value, rewards[rows]) - gain.mean() - 0.01 * policy.entropy().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            print(loss.item())
        if change.square().mean() > 1e-3:
            break
digest(agent, optimizer)
