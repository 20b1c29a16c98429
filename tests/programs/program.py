"""A training program drawn from a seed: its idioms, its batches, and the loop and preset that it runs under."""

from random import Random

import torch

from programs.faults import NAN, BadRow, draw_faults
from programs.layers import draw_layers
from programs.memories import draw_memories
from programs.terms import ROWS, Regression, draw_terms

PRESETS = {"default": 8, "strict": 1, "observe": 1, "resilient": 4, "unattended": 6}
LOOPS = {"closure": 80, "no closure": 14, "Lightning": 6}
BRANCHES = {None: 9, "float": 1, "item": 1, "tensor": 1}
SCHEDULES = [".x.x", ".xx.", "x.x", ".x.", "x."]
"""Healthy steps and faulty ones. Each has a healthy step after a repair, and in most the fault comes back."""


class Program:
    def __init__(self, seed):
        random = Random(seed)

        def pick(weights):
            return random.choices(list(weights), list(weights.values()))[0]

        self.seed = seed
        self.preset = pick(PRESETS)
        self.loop = pick(LOOPS)
        self.accumulates = 1 if self.loop == "closure" else random.choice([1, 2])
        self.has_two_stages = self.loop != "Lightning" and random.random() < 0.15
        self.fills_gaps = random.random() < 0.2
        self.branch = pick(BRANCHES)
        self.layers = draw_layers(random)
        self.faults = draw_faults(random, may_drop_rows=self.preset == "unattended")
        self.terms = [Regression(has_outliers=self.branch is not None), *draw_terms(random), *self.faults]
        self.memories = draw_memories(random)

        schedule = random.choice(SCHEDULES)
        if self.loop == "no closure":
            schedule += "xx"  # a fault's first two steps are lost
        self.spoiled = [self._draw_spoiled(random, mark == "x") for mark in schedule]
        """For each step and each of its batches, the rows that each fault spoils."""

    def _draw_spoiled(self, random, is_faulty):
        window = [{} for _ in range(self.accumulates)]
        if is_faulty:
            for fault in random.sample(self.faults, random.randint(1, len(self.faults))):
                random.choice(window)[fault.name] = sorted(random.sample(range(ROWS), random.choice([1, 1, 2])))
        return window

    def windows(self):
        """Makes each step's batches, the same on every call."""
        torch.manual_seed(self.seed)
        return [[self._batch(step, spoiled) for spoiled in window] for step, window in enumerate(self.spoiled)]

    def _batch(self, step, spoiled):
        x = torch.randn(ROWS, 3)
        x[spoiled.get(BadRow.__name__, []), 0] = NAN
        if self.fills_gaps:
            x[torch.rand(ROWS) < 0.2, 2] = NAN
        parts = {term.name: term.data(step, spoiled.get(term.name, [])) for term in self.terms + self.memories}
        return {"x": x, **parts}

    def bad_samples(self, step):
        """The samples that may be dropped, each as its batch's position and its row."""
        return {
            (position, row)
            for position, spoiled in enumerate(self.spoiled[step])
            for fault in self.faults
            if fault.blames_rows
            for row in spoiled.get(fault.name, [])
        }

    def __str__(self):
        habits = {
            f"accumulates {self.accumulates} batches": self.accumulates > 1,
            "backward in two stages": self.has_two_stages,
            "fills NaN in an optional column": self.fills_gaps,
            f"branches on the loss by {self.branch}": self.branch,
        }
        lines = [
            f"program {self.seed}: preset {self.preset}, loop {self.loop}",
            f"  model: {', '.join(['linear', *self.layers, *filter(habits.get, habits)])}",
            f"  loss: {' + '.join(map(repr, self.terms + self.memories))}",
            *(f"  step {step} spoils rows {window}" for step, window in enumerate(self.spoiled) if any(window)),
        ]
        return "\n".join(lines)
