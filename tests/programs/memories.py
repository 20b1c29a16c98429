"""What a program remembers from step to step, and the places where it keeps that."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import nn

from programs.layers import Reverse
from programs.terms import ROWS, WIDTH, Term

GLOBALS = {}


class OnObject:
    def __init__(self, name, value):
        self.value = value


class OnModule(nn.Module):
    def __init__(self, name, value):
        super().__init__()
        self.value = value


class InBuffer(nn.Module):
    def __init__(self, name, value):
        super().__init__()
        self.register_buffer("value", value)


class InClosure:
    def __init__(self, name, value):
        def read():
            return value

        def write(new):
            nonlocal value
            value = new

        self.read = read
        self.write = write

    value = property(lambda self: self.read(), lambda self, new: self.write(new))


class InGlobal:
    def __init__(self, name, value):
        self.name = name
        self.value = value

    @property
    def value(self):
        return GLOBALS[self.name]

    @value.setter
    def value(self, new):
        GLOBALS[self.name] = new


HOMES = {
    "module": OnModule,
    "buffer": InBuffer,
    "outside module": OnModule,
    "outside object": OnObject,
    "closure variable": InClosure,
    "global": InGlobal,
}
IN_THE_MODEL = ("module", "buffer")


@dataclass
class Memory(Term):
    """A term that reads and writes `home.value`."""

    home: str

    def start(self):
        raise NotImplementedError

    def term(self, h, head, data, home):
        return 0

    def note(self, loss, home):
        """Called with the finished loss."""


class Bank(Memory):
    """Each sample's last prediction, in a tensor that is edited in place."""

    def start(self):
        return torch.zeros(ROWS + 3)

    def data(self, step, rows):
        return {"index": torch.randperm(ROWS + 3)[:ROWS]}

    def term(self, h, head, data, home):
        p = head(h)[:, 0]
        loss = (p - home.value[data["index"]]).pow(2).mean()
        home.value[data["index"]] = p.detach()
        return loss


class Centre(Memory):
    """A moving average, in a tensor that each step replaces."""

    def start(self):
        return torch.ones(WIDTH)

    def term(self, h, head, data, home):
        home.value = 0.5 * home.value + 0.5 * h.detach().mean(0)
        return (h - home.value).pow(2).mean()


class ListQueue(Memory):
    def start(self):
        return [torch.ones(WIDTH)]

    def term(self, h, head, data, home):
        loss = (h @ torch.stack(home.value).T).logsumexp(1).mean()
        home.value.append(h.detach().mean(0))
        del home.value[:-3]
        return loss


class DequeQueue(Memory):
    def start(self):
        return deque([torch.ones(WIDTH)], maxlen=2)

    def term(self, h, head, data, home):
        loss = (h - sum(home.value)).pow(2).mean()
        home.value.append(h.detach().mean(0))
        return loss


class Statistics(Memory):
    def start(self):
        return {"batches": 0, "total": torch.zeros(WIDTH)}

    def term(self, h, head, data, home):
        home.value["batches"] += 1
        home.value["total"] = home.value["total"] + h.detach().mean(0)
        return (h - home.value["total"] / home.value["batches"]).pow(2).mean()


class ReversalSchedule(Memory):
    """A counter that shows in the gradient alone."""

    def start(self):
        return 0

    def term(self, h, head, data, home):
        home.value += 1
        return (head(Reverse.apply(h, 0.3 * home.value)) - 1).pow(2).mean()


class LossLog(Memory):
    """Written and never read, as Lightning's `self.outputs.append(...)`."""

    def start(self):
        return []

    def note(self, loss, home):
        home.value.append(loss.detach())


def draw_memories(random):
    kinds = [Bank, Centre, ListQueue, DequeQueue, Statistics, ReversalSchedule, LossLog]
    memories = []
    for kind in random.sample(kinds, random.choice([0, 0, 0, 1, 1, 1, 2])):
        inside = IN_THE_MODEL if kind in (Bank, Centre) else ["module"]
        outside = [home for home in HOMES if home not in IN_THE_MODEL]
        memories.append(kind(random.choice(inside if random.random() < 0.6 else outside)))
    return memories
