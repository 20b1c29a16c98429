"""What the guard may make of a step. The answers come from plain torch, started from the state that the step had."""

from collections import deque
from dataclasses import dataclass, field
from itertools import product

import torch

from programs.memories import IN_THE_MODEL, Bank, LossLog, ReversalSchedule
from programs.terms import ROWS
from programs.trainee import RANDOM_STREAM, Trainee

ACCEPTED = {
    "default": {"exact", "convention"},
    "resilient": {"exact", "convention", "approximate"},
    "unattended": {"exact", "convention", "approximate", "partial"},
}


class Violation(Exception):
    """The guard broke a promise."""


@dataclass
class Record:
    """What was seen of one guarded step, and what the guard said of it."""

    weights_before: dict
    state_before: dict
    weights: dict = None
    state: dict = None
    gradients: dict = None
    action: str = "taken"
    """`taken`, or the action of its incident. A step that a swap mended is `repaired`."""
    fidelities: set = field(default_factory=set)
    rules: set = field(default_factory=set)
    dropped: set = field(default_factory=set)
    reason: str = ""


@dataclass
class Answer:
    losses: list
    gradients: dict
    state: dict
    buffers: list
    streams: list
    """The random stream as each batch found it."""


class Oracle:
    def __init__(self, program):
        self.program = program
        self.windows = program.windows()
        self.twin = Trainee(program)
        self.optimizer = self.twin.optimizer()
        is_half = any(getattr(fault, "dtype", None) is torch.half for fault in program.faults)
        self.tolerance = 1e-2 if is_half else 1e-3

    def judge(self, step, record):
        """Raises a `Violation`, or returns whether the step had a gradient or a buffer that was not finite."""
        plain = self.answer(record, self.windows[step])
        is_faulty = not is_finite([plain.gradients, plain.buffers])
        if not is_faulty and is_finite(plain.losses):
            require(record.action == "taken", f"a healthy step was {record.action}")
            self.check_unchanged(record, plain, "a healthy step")
        elif self.program.preset == "strict":
            require(record.action == "halted", f"a bad step was {record.action}, not halted")
            self.check_undone(record, plain)
        elif self.program.preset == "observe" or not is_faulty:
            require(record.action == "observed", f"a step to observe was {record.action}")
            self.check_unchanged(record, plain, "an observed step")
        elif record.action == "skipped":
            self.check_undone(record, plain)
        else:
            require(record.action == "repaired", f"a bad step was {record.action}")
            self.check_repaired(step, record, plain)
        return is_faulty

    def answer(self, record, window, forms=None, streams=None):
        """Runs a step with no guard. With `streams`, a batch draws as it first did, even if an earlier one shrank."""
        self.twin.load(record.weights_before, record.state_before)
        losses = []
        found = []
        for position, batch in enumerate(window):
            if streams:
                torch.set_rng_state(streams[position])
            found.append(torch.get_rng_state())
            losses.append(self.twin.backward(batch, forms).detach())
        return Answer(losses, self.twin.gradients(), self.twin.state(), list(self.twin.model.buffers()), found)

    def check_unchanged(self, record, plain, what):
        require_all(is_same, record.gradients, plain.gradients, f"{what} has another gradient")
        require_all(is_same, record.state, plain.state, f"{what} left another state")
        self.check_update(record)

    def check_update(self, record):
        self.twin.load(record.weights_before, record.state_before)
        for name, weight in self.twin.model.named_parameters():
            weight.grad = record.gradients[name]
        self.optimizer.step()
        require_all(is_same, record.weights, self.twin.weights(), "the update is not that of the gradient")

    def check_undone(self, record, plain):
        require_all(is_same, record.weights, record.weights_before, "a step that was not taken moved a weight")
        memories = {memory.name: memory for memory in self.program.memories}
        for name, found in record.state.items():
            before = record.state_before[name]
            if name != RANDOM_STREAM and not self.is_undone(memories.get(name), found, before, plain.state[name]):
                raise Violation(
                    f"a step that was not taken left a trace: {name} is {found}, was {before}, "
                    f"and one pass leaves {plain.state[name]}"
                )

    def is_undone(self, memory, found, before, once):
        """Whether a piece of state is as it may be after a skip. `once` is what one pass leaves."""
        if memory is None or memory.home == "buffer":
            return is_same(found, before)
        if self.program.loop == "no closure":
            if isinstance(memory, LossLog) and len(found) == len(once):
                # A swap may have mended one batch's loss before another batch failed.
                return all(is_same(new, plain) or not is_finite(plain) for new, plain in zip(found, once, strict=True))
            if memory.home in IN_THE_MODEL and is_same(found, before):  # it goes back with a queue that got a NaN
                return True
            return is_same(found, once) or (is_finite(found) and not is_finite(once))
        is_held_by_the_task = self.program.loop == "Lightning" and memory.home == "outside object"
        if memory.home in IN_THE_MODEL or is_held_by_the_task or isinstance(memory, Bank):
            return is_same(found, before)
        if not is_finite(once):
            return is_same(found, once) if isinstance(memory, LossLog) and not is_finite(found) else is_finite(found)
        if isinstance(memory, ReversalSchedule | LossLog) and memory.home != "outside module":
            return is_same(found, once)
        return is_same(found, once) or is_same(found, before)

    def check_repaired(self, step, record, plain):
        refused = record.fidelities - ACCEPTED[self.program.preset]
        require(not refused, f"the preset does not accept the repair: {refused}")
        if record.dropped:
            require("partial" in ACCEPTED[self.program.preset], "the preset does not drop samples")
            require(record.fidelities & {"partial", "approximate"}, "a step that lost samples is labelled as whole")
            sound = record.dropped - self.program.bad_samples(step)
            require(not sound, f"sound samples were dropped: {sound}")

        window = [without_rows(batch, position, record.dropped) for position, batch in enumerate(self.windows[step])]
        fixes = self.fixes(may_approximate="approximate" in record.fidelities)
        answers = [self.answer(record, window, forms, plain.streams) for forms in fixes]
        answers = [answer for answer in answers if is_finite(answer.gradients)]
        require(answers, f"a step with no true gradient was repaired: took {record.gradients}")
        matches = (answer for answer in answers if not differences(self.is_close, record.gradients, answer.gradients))
        answer = next(matches, answers[0])
        require_all(self.is_close, record.gradients, answer.gradients, "a repair has a wrong gradient")

        if is_same(record.state[RANDOM_STREAM], plain.state[RANDOM_STREAM]):
            del answer.state[RANDOM_STREAM]  # a smaller batch draws less, and the stream may end after either
        if "LossLog" in answer.state:
            answer.state["LossLog"] = as_logged(
                answer.state["LossLog"], record.state["LossLog"], plain.state["LossLog"]
            )
        require_all(self.is_close, record.state, answer.state, "a repair left another state than one pass does")
        self.check_update(record)

    def fixes(self, may_approximate):
        """Each way to fix the program: every term by hand, or some of the faults approximated."""
        by_hand = {term.name: "by_hand" for term in self.program.terms}
        names = [fault.name for fault in self.program.faults]
        for forms in product(["by_hand", "approximated"] if may_approximate else ["by_hand"], repeat=len(names)):
            yield by_hand | dict(zip(names, forms, strict=True))

    def is_close(self, found, expected):
        """Each tensor is measured by its own size, so that a large one hides nothing beside it."""

        def is_near(one, other):
            if not other.is_floating_point():
                return one.equal(other)
            slack = self.tolerance * (other.nan_to_num(0, 0, 0).abs().max().item() + 0.03)
            return torch.allclose(one, other, rtol=0, atol=slack, equal_nan=True)

        return agree(found, expected, is_near)


def as_logged(fixed, found, written):
    """The log of losses that is due. A loss that was not finite may be logged as it was written."""
    if len(found) != len(fixed):
        return fixed
    return [
        old if is_same(new, old) and not is_finite(old) else due
        for due, new, old in zip(fixed, found, written, strict=True)
    ]


def without_rows(batch, position, dropped):
    kept = [row for row in range(ROWS) if (position, row) not in dropped]

    def shortened(part):
        if isinstance(part, dict):
            return {key: shortened(item) for key, item in part.items()}
        return part[kept] if isinstance(part, torch.Tensor) else part

    return shortened(batch) if len(kept) < ROWS else batch


def items_of(value):
    return list(value.values() if isinstance(value, dict) else value)


def is_finite(value):
    if isinstance(value, dict | list | deque):
        return all(map(is_finite, items_of(value)))
    return not isinstance(value, torch.Tensor) or bool(value.isfinite().all())


def agree(found, expected, tensors_agree):
    """Whether two values have the same structure and types, and tensors that agree."""
    if type(found) is not type(expected):
        return False
    if isinstance(expected, torch.Tensor):
        return (found.dtype, found.shape) == (expected.dtype, expected.shape) and tensors_agree(found, expected)
    if isinstance(expected, dict | list | deque):
        pairs = zip(items_of(found), items_of(expected), strict=True)
        return len(found) == len(expected) and all(agree(*pair, tensors_agree) for pair in pairs)
    return found == expected


def is_same(found, expected):
    """Whether they are equal to the last bit, with NaN in the same places."""
    return agree(found, expected, lambda one, other: one.equal(other) or torch.allclose(one, other, 0, 0, True))


def differences(test, found, expected):
    return [name for name in expected if not test(found[name], expected[name])]


def require_all(test, found, expected, message):
    if names := differences(test, found, expected):
        raise Violation(f"{message}: {names[0]} is {found[names[0]]}, not {expected[names[0]]}")


def require(condition, message):
    if not condition:
        raise Violation(message)
