"""A replay starts from the Python state that the step started from, and afterwards that state has seen it once."""

import array
import itertools
import queue
import random
import signal
import sys
from collections import OrderedDict, UserDict, deque
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from harness import NAN, Guarded, Weights, unseen
from scipy.sparse import csr_array
from stateful_steps import HEALTHY, HOPELESS, REPAIRABLE, by_hand, gradients_of, overwrite_a_cell
from torch import nn
from torch.quasirandom import SobolEngine
from torchmetrics import CatMetric, SumMetric

from gradguard import GuardedOptimizer, is_replaying


@dataclass
class Meter:
    total: float = 0.0
    values: list = field(default_factory=list)


class Slotted:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0.0


def overwrite(bank, value):
    """Reads the old value. Writing twice looks just like writing once."""
    old = float(bank[0])
    bank[0] = value
    return old


def through_data(bank, value):
    return overwrite(bank.data, value)


def append(queue, value):
    queue.append(value)
    return float(len(queue) % 7 + queue[-2] + queue[0])


def add_to_total(meter, value):
    meter.total += value
    return meter.total


def evict_the_oldest(cache, value):
    name, old = cache.popitem(last=False)
    cache[name] = old + value
    return old


def call_a_metric(metric, value):
    metric(value)
    return float(metric.compute().sum())


def close_a_window(metric, value):
    metric.update(value)
    total = float(metric.compute().sum())
    if total > 9:
        metric.reset()
    return total


class MetricWithHistory(SumMetric):
    def __init__(self):
        super().__init__(nan_strategy="disable")
        self.history = [1.0]


# Each is some state, and a function that writes a number to it and returns what it read there.
def add_a_row(table, value):
    table.loc[len(table)] = value
    return table["last"].sum()


STATES = {
    "a tensor": (lambda: torch.ones(3), overwrite),
    "a large tensor": (lambda: torch.ones(2**17), overwrite),
    "a tensor's data": (lambda: torch.ones(3), through_data),
    "a large tensor's data": (lambda: torch.ones(2**17), through_data),
    "an array": (lambda: np.ones(3), overwrite),
    "a large array": (lambda: np.ones(2**17), overwrite),
    "an array of lists": (lambda: np.array([[1.0], []], object), lambda queues, v: append(queues[0], v)),
    "a subclass of arrays": (lambda: np.ma.ones(3), overwrite),
    "a list": (lambda: [1.0], append),
    "a long list": (lambda: [1.0] * 5000, append),
    "a long ring": (lambda: [1.0] * 5000, overwrite),
    "a deque": (lambda: deque([1.0, 2.0], maxlen=3), append),
    "a long deque": (lambda: deque(map(float, range(5000)), maxlen=5000), append),
    "a dict": (lambda: {0: 1.0}, overwrite),
    "a large dict": (lambda: dict.fromkeys(range(5000), 1.0), overwrite),
    "a cache": (lambda: OrderedDict(a=1.0, b=2.0, c=3.0), evict_the_oldest),
    "a queue for each class": (lambda: {i: [1.0] for i in range(100)}, lambda queues, v: append(queues[70], v)),
    "an object": (Meter, add_to_total),
    "slots": (Slotted, add_to_total),
    "a namespace": (lambda: SimpleNamespace(total=0.0), add_to_total),
    "a library's container": (lambda: UserDict({0: 1.0}), overwrite),
    "a library's sampler": (lambda: SobolEngine(1), lambda engine, _: 1 + float(engine.draw())),
    "a library's matrix": (lambda: csr_array(np.ones(3)), overwrite),
    "a table": (lambda: pd.DataFrame({"last": [1.0]}), overwrite_a_cell),
    "a table that grows": (lambda: pd.DataFrame({"last": [1.0]}), add_a_row),
    "a series": (lambda: pd.Series([1.0]), overwrite),
    "a graph": (lambda: nx.Graph([(0, 1, {0: 1.0})]), lambda graph, v: overwrite(graph[0][1], v)),
    "a metric that lists its inputs": (lambda: CatMetric(nan_strategy="disable"), call_a_metric),
    "a metric that is reset": (lambda: CatMetric(nan_strategy="disable"), close_a_window),
    "a metric's own list": (MetricWithHistory, lambda metric, v: call_a_metric(metric, v) + append(metric.history, v)),
}


@pytest.mark.parametrize(("make", "use"), STATES.values(), ids=STATES)
@pytest.mark.parametrize("healthy_steps", [0, 5])
def test_state_on_a_module_sees_each_good_batch_once(make, use, healthy_steps):
    def use_state(model, value):
        return use(model.state, value)

    kinds = [HEALTHY] * healthy_steps + [REPAIRABLE, HOPELESS, HEALTHY, REPAIRABLE]
    with pytest.MonkeyPatch.context() as patch:
        made = Weights.__init__
        patch.setattr(Weights, "__init__", lambda self, w: (made(self, w), setattr(self, "state", make()))[0])
        torch.testing.assert_close(gradients_of(kinds, use_state)[0], by_hand(kinds, use_state))


@pytest.mark.parametrize(("make", "use"), STATES.values(), ids=STATES)
def test_state_outside_the_model_is_rewound_too(make, use):
    kinds, state, twin = [HEALTHY] * 5 + [REPAIRABLE, HEALTHY], make(), make()
    found, _ = gradients_of(kinds, lambda _, value: use(state, value))
    torch.testing.assert_close(found, by_hand(kinds, lambda _, value: use(twin, value)))


passes = 0


class Reversal:
    calls = 0


def count_in_a_global(model, value):
    global passes
    passes += 1
    return passes


def count_on_a_class(model, value):
    Reversal.calls += 1
    return Reversal.calls


def count_in_a_default(model, value, seen=[]):  # noqa: B006
    seen.append(value)
    return len(seen)


@pytest.mark.parametrize("count", [count_in_a_global, count_on_a_class, count_in_a_default])
def test_a_schedule_wherever_the_code_keeps_it(count):
    before = count(None, 0)
    found, _ = gradients_of([HEALTHY] * 4 + [REPAIRABLE], count)
    torch.testing.assert_close(found[-1], torch.full((2,), (before + 5) * 0.5**0.5))
    assert count(None, 0) == before + 6


def test_a_switch_that_flips_on_the_bad_step():
    is_warm = False

    def factor(model, value):
        nonlocal is_warm
        was_warm, is_warm = is_warm, value > 6
        return 3.0 if was_warm else 1.0

    found, _ = gradients_of([HEALTHY] * 5 + [REPAIRABLE], factor)
    torch.testing.assert_close(found[-1], torch.full((2,), 0.5**0.5))


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_of_ones_own_is_rewound_for_a_replay_and_moves_on_after_a_skip(make):
    stream, twin = make(0), make(0)
    found, _ = gradients_of([REPAIRABLE, HOPELESS, REPAIRABLE], lambda *_: stream.random())
    first, _, third = (torch.full((2,), twin.random() * 0.5**0.5) for _ in range(3))
    torch.testing.assert_close(found, [first, None, third])


def test_a_module_outside_the_model_holds_nothing_of_a_skipped_batch():
    model, teacher, twin = nn.Linear(2, 2), nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    guarded, keep = Guarded(model), torch.tensor([[0.0], [1], [1]])
    batches = [torch.randn(3, 2) for _ in range(6)]
    batches[4][0, 0] = NAN
    for x in batches:
        guarded.step(lambda x=x: (model(teacher(x)).exp() * keep).log()[1:].sum())
    for x in batches[:4] + batches[5:]:
        twin(x)
    torch.testing.assert_close(teacher.state_dict(), twin.state_dict())


def test_after_a_skip_a_cursor_and_a_log_outside_move_on_but_a_running_mean_is_not_poisoned():
    model, batches, log, cursor, mean = Weights([1.0, 1.0]), [HEALTHY, HOPELESS, HEALTHY], [], 0, 0.0
    guarded = Guarded(model)

    def loss():
        nonlocal cursor, mean
        value = (batches[cursor] * model.w).sum()
        cursor, mean = cursor + 1, mean + value.item()
        log.append(value.item())
        return value

    while cursor < len(batches):
        guarded.step(loss)
    assert (len(log), mean) == (3, 12)


@pytest.mark.parametrize(
    ("hide", "name"),
    [(lambda f: f, "`bank`"), (unseen, f"a tensor at {__file__}:{overwrite.__code__.co_firstlineno + 3}")],
    ids=["begun late", "out of reach"],
)
def test_a_tensor_with_no_copy_costs_one_step_and_is_named(hide, name):
    bank = torch.ones(3)
    use = hide(lambda value: through_data(bank, value) if value > 6 else 1.0)
    found, guarded = gradients_of([HEALTHY] * 5 + [REPAIRABLE] * 2, lambda _, value: use(value))
    reason = guarded.optimizer.incidents[0].reason
    assert found[5] is None
    assert f"writes to {name}" in reason
    torch.testing.assert_close(found[6], torch.full((2,), 7 * 0.5**0.5))


def test_a_sum_that_nothing_reads_prevents_no_repair():
    total = torch.zeros(())
    add = unseen(total.add_)
    assert gradients_of([REPAIRABLE], lambda _, value: (add(value), 1.0)[1])[0][0] is not None


@pytest.mark.parametrize(
    "make",
    [itertools.count, lambda: iter(range(99)), lambda: (i for i in range(99)), lambda: itertools.cycle(range(99))],
)
def test_an_iterator_cannot_be_put_back_and_is_named(make):
    schedule = make()
    found, guarded = gradients_of([HEALTHY, REPAIRABLE], lambda *_: 1 + 1e-9 * next(schedule))
    (incident,) = guarded.optimizer.incidents
    assert (found[1], "writes to `schedule`" in incident.reason, incident.culprits[0].op) == (None, True, "sqrt")


def test_a_hook_that_the_bad_step_registers_is_not_doubled():
    def register_once(model, value):
        if not hasattr(model, "handle"):
            model.handle = model.w.register_hook(lambda gradient: 3 * gradient)
        return 1.0

    found, _ = gradients_of([REPAIRABLE, HEALTHY], register_once)
    assert found[0] is None
    torch.testing.assert_close(found[1], torch.full((2,), 3 * (5 / 8) ** 0.5))


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_counter_that_the_user_holds_still(reads_first):
    def count(model, value):
        before = getattr(model, "count", 1)
        if not is_replaying():
            model.count = before + 1
        return before if reads_first else getattr(model, "count", 1)

    kinds = [REPAIRABLE, HEALTHY]
    torch.testing.assert_close(gradients_of(kinds, count)[0], by_hand(kinds, count))


def test_a_held_counter_whose_moment_is_unclear_causes_a_skip():
    def count(model, value):
        is_quiet = is_replaying()
        before = getattr(model, "count", 1)
        if not (is_replaying() and is_quiet):
            model.count = before + 1
        return before

    assert gradients_of([REPAIRABLE], count)[0] == [None]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signal")
def test_a_signal_in_the_bad_step_is_not_forgotten():
    flags, interrupt = SimpleNamespace(stop=False), unseen([signal.SIGUSR1] + [None] * 9)

    def on_signal(*_):
        flags.stop = True

    def step(model, value):
        if number := interrupt():
            signal.raise_signal(number)
        return 1.0 + 0 * flags.stop

    before = signal.signal(signal.SIGUSR1, on_signal)
    try:
        assert gradients_of([REPAIRABLE], step)[0][0] is not None
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert flags.stop


def test_with_no_closure_a_skip_takes_the_poison_out_of_a_modules_bank():
    model = Weights([1.0, 1.0])
    model.bank = torch.zeros(2)
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0.0), model)
    for x in (HEALTHY, HOPELESS, HEALTHY):
        optimizer.zero_grad()
        (model.w * (x + model.bank)).sum().backward()
        model.bank += x
        optimizer.step()
    torch.testing.assert_close((model.w.grad, model.bank), (2 * HEALTHY, 2 * HEALTHY))


def test_a_scheduler_that_the_closure_steps_is_stepped_once():
    model = Weights([1.0, 1.0])
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=1.0), model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def closure():
        optimizer.zero_grad()
        (loss := (REPAIRABLE * model.w).sqrt()[1]).backward()
        scheduler.step()
        return loss

    optimizer.step(closure)
    assert (model.w.tolist(), scheduler.last_epoch) == ([1, 0.5], 1)


def test_after_a_skip_a_queue_outside_keeps_its_features_and_labels_together():
    model, features, labels = Weights([1.0, 1.0]), torch.zeros(0), deque()
    guarded = Guarded(model)

    def loss(x):
        nonlocal features
        features = torch.cat([features, x])
        labels.append(torch.ones(2))
        return (features * torch.cat([*labels])).sum() * model.w.sum()

    assert [guarded.step(partial(loss, x)).gradient is None for x in (HEALTHY, HOPELESS, HEALTHY)] == [0, 1, 0]
    assert (len(features), len(labels)) == (4, 2)


def test_a_queue_of_tensors_cannot_be_put_back_and_is_named():
    fifo = queue.Queue()
    fifo.put(torch.ones(1))
    found, guarded = gradients_of([REPAIRABLE], lambda _, value: (fifo.put(torch.ones(1)), fifo.get())[1])
    assert (found, "writes to `fifo`" in guarded.optimizer.incidents[0].reason) == ([None], True)


def test_an_optimizer_that_the_step_runs_by_itself_steps_once():
    def run(kinds):
        multiplier = torch.ones((), requires_grad=True)
        inner = torch.optim.SGD([multiplier], 0.1, momentum=0.9)

        def factor(model, value):
            inner.zero_grad()
            multiplier.square().backward()
            inner.step()
            return multiplier.item()

        gradients_of(kinds, factor)
        return multiplier

    torch.testing.assert_close(run([HEALTHY] * 4 + [REPAIRABLE, HEALTHY]), run([HEALTHY] * 6))
    torch.testing.assert_close(run([HOPELESS, HEALTHY, HEALTHY]), run([HEALTHY] * 2))


def test_a_large_array_that_is_first_written_after_a_warm_up_is_soon_copied():
    def run(bank):
        return lambda _, value: overwrite(bank, value) if value > 6 else 1.0

    kinds = [HEALTHY] * 9 + [REPAIRABLE, HEALTHY]
    torch.testing.assert_close(gradients_of(kinds, run(np.ones(2**17)))[0], by_hand(kinds, run(np.ones(2**17))))


@pytest.mark.parametrize("library", [random, np.random], ids=["Python", "NumPy"])
@pytest.mark.parametrize("first_draw", [0, 4])
def test_a_replay_draws_what_the_pass_drew_from_a_library_or_the_step_is_skipped(library, first_draw):
    model, x = Weights([1.0, 1.0]), torch.tensor([0.0, 4.0])
    guarded = Guarded(model)
    for index in range(4):
        guarded.step(lambda index=index: model.w.sum() * (library.random() if index >= first_draw else 1))
    library.seed(5)
    draws = [library.random() for _ in range(3)]
    library.seed(5)
    first, second = (guarded.step(lambda: (x * model.w).sqrt()[1] * library.random()) for _ in range(2))
    if first_draw:
        assert (first.incident.action, "stream" in first.incident.reason) == ("skipped", True)
    else:
        assert first.gradient.tolist() == pytest.approx([0, draws[0]])
    assert (second.gradient.tolist(), library.random()) == (pytest.approx([0, draws[1]]), draws[2])


@pytest.mark.parametrize("make", [bytearray, partial(array.array, "d")], ids=["bytes", "doubles"])
def test_a_packed_array_has_seen_a_repaired_batch_once_and_a_skipped_one_never(make):
    model = Weights([1.0, 1.0])
    model.seen, guarded = make(), Guarded(model)
    for x in (REPAIRABLE, HOPELESS):
        guarded.step(lambda x=x: (model.seen.append(1), (x * model.w).sqrt()[1])[1])
    assert list(model.seen) == [1]


def test_with_no_closure_a_modules_count_goes_back_with_its_sum():
    model = torch.nn.Linear(2, 1)
    model.total, model.count = torch.zeros(2), 0
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    for value in (1.0, torch.nan, 3.0):
        x = torch.full((2,), value)
        model.total, model.count = model.total + x, model.count + 1
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
    assert (model.total.tolist(), model.count) == ([4.0, 4.0], 2)
