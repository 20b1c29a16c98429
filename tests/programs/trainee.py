"""A program's model and training code, with all of its state. It knows nothing of the guard."""

from collections import deque

import torch
from torch import nn

from programs.layers import LAYERS
from programs.memories import HOMES, IN_THE_MODEL
from programs.terms import WIDTH

RANDOM_STREAM = "random stream"


class Trainee:
    def __init__(self, program):
        torch.manual_seed(program.seed + 1)
        self.program = program
        self.homes = {memory.name: HOMES[memory.home](memory.name, memory.start()) for memory in program.memories}
        inside = {memory.name: self.homes[memory.name] for memory in program.memories if memory.home in IN_THE_MODEL}
        layers = [LAYERS[name]() for name in program.layers]
        self.model = nn.ModuleDict(
            {
                "trunk": nn.Sequential(nn.Linear(3, WIDTH, bias=False), *layers, nn.Tanh()),
                "heads": nn.ModuleDict({term.name: term.head() for term in program.terms + program.memories}),
                "homes": nn.ModuleDict(inside),
            }
        )

    def optimizer(self):
        """Weight decay makes a step on zeros differ from no step."""
        return torch.optim.SGD(self.model.parameters(), lr=0.002, weight_decay=0.1)

    def features(self, batch):
        x = batch["x"]
        if self.program.fills_gaps:
            x = torch.cat([x[:, :2], x[:, 2:].nan_to_num()], 1)
        return self.model.trunk(x)

    def loss(self, h, batch, forms=None):
        """`forms` names the method to call for each term, in place of `written`."""
        heads = self.model.heads
        loss = 0
        for term in self.program.terms:
            form = getattr(term, forms[term.name]) if forms else term.written
            loss = loss + form(h, heads[term.name], batch[term.name])
        for memory in self.program.memories:
            loss = loss + memory.term(h, heads[memory.name], batch[memory.name], self.homes[memory.name])
        if self.is_outlier(loss):
            loss = 0.05 * loss
        for memory in self.program.memories:
            memory.note(loss, self.homes[memory.name])
        return loss

    def is_outlier(self, loss):
        if self.program.branch == "float":
            return float(loss.detach()) > 150
        if self.program.branch == "item":
            return loss.item() > 150
        return self.program.branch == "tensor" and bool(loss > 150)

    def backward(self, batch, forms=None):
        """Adds one batch's share to the gradients, and returns its loss."""
        h = self.features(batch)
        cut = h.detach().requires_grad_() if self.program.has_two_stages else h
        loss = self.loss(cut, batch, forms)
        (loss / self.program.accumulates if self.program.accumulates > 1 else loss).backward()
        if self.program.has_two_stages:
            h.backward(cut.grad)
        return loss

    def weights(self):
        return {name: weight.detach().clone() for name, weight in self.model.named_parameters()}

    def gradients(self):
        return {name: copied(weight.grad) for name, weight in self.model.named_parameters()}

    def state(self):
        """A copy of everything but the weights that a step reads or writes."""
        buffers = {name: buffer.clone() for name, buffer in self.model.trunk.named_buffers()}
        memories = {name: copied(home.value) for name, home in self.homes.items()}
        return {**buffers, **memories, RANDOM_STREAM: torch.get_rng_state()}

    @torch.no_grad()
    def load(self, weights, state):
        for name, weight in self.model.named_parameters():
            weight.copy_(weights[name])
            weight.grad = None
        for name, buffer in self.model.trunk.named_buffers():
            buffer.copy_(state[name])
        for name, home in self.homes.items():
            home.value = copied(state[name])
        torch.set_rng_state(state[RANDOM_STREAM])


def copied(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, deque):
        return deque(map(copied, value), value.maxlen)
    if isinstance(value, list):
        return [copied(item) for item in value]
    return value
