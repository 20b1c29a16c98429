"""Runs a program under the guard, and records each step for the oracle."""

from collections import defaultdict
from functools import cache
from unittest.mock import patch

import lightning as L
import torch
from harness import fit, unseen

from gradguard import GradGuard, GuardedOptimizer, TrainingHalted, is_replaying
from gradguard.core.output import Reporter
from gradguard.loops.plain.listener import this_threads_listener
from gradguard.policy import load_policy
from programs.oracle import Record, is_finite
from programs.trainee import Trainee


class Recorder:
    """Notes the state before and after each step, and what the guard reported in between."""

    def __init__(self, trainee, guard):
        self.trainee = trainee
        self.guard = guard
        self.records = []
        self.labels = defaultdict(set)
        """By rule. A step that a swap mends has no incident, and goes by the labels of earlier ones."""

    @torch.no_grad()
    def begin(self):
        self.records.append(Record(self.trainee.weights(), self.trainee.state()))
        self.known = len(self.guard.incidents)
        self.mended = self.mended_steps()

    def mended_steps(self):
        return {(swap.site, tuple(swap.rules)): swap.mended_steps for swap in self.guard.swaps}

    @torch.no_grad()
    def end(self, halt=None):
        record = self.records[-1]
        record.weights = self.trainee.weights()
        record.state = self.trainee.state()
        record.gradients = self.trainee.gradients()
        for (site, rules), count in self.mended_steps().items():
            if count > self.mended.get((site, rules), 0):
                record.action = "repaired"
                record.rules.update(rules)
        for incident in self.guard.incidents[self.known :]:
            record.action = incident.action
            record.reason = incident.reason
            record.dropped.update(map(tuple, incident.dropped_samples))
            record.rules.update(culprit.rule for culprit in incident.culprits if culprit.rule)
            record.fidelities.update({incident.fidelity} - {None})
        for rule in record.rules:
            self.labels[rule] |= record.fidelities
        if not record.fidelities:
            record.fidelities = {label for rule in record.rules for label in self.labels[rule]}
        if halt is not None:
            record.action = "halted"
            record.reason = str(halt)

    @property
    def is_over(self):
        """Whether an observed step has ruined the weights, after which there is nothing to learn."""
        return not is_finite(self.records[-1].weights)


def with_closure(optimizer, trainee, window):
    (batch,) = window

    def closure():
        optimizer.zero_grad()
        return trainee.backward(batch)

    optimizer.step(closure)


def with_no_closure(optimizer, trainee, window):
    optimizer.zero_grad()
    for batch in window:
        trainee.backward(batch)
    optimizer.step()


def in_own_loop(trainee, windows, policy):
    take_step = with_closure if trainee.program.loop == "closure" else with_no_closure
    optimizer = GuardedOptimizer(trainee.optimizer(), trainee.model, policy)
    recorder = Recorder(trainee, optimizer)
    for window in windows:
        recorder.begin()
        try:
            take_step(optimizer, trainee, window)
        except TrainingHalted as halt:
            recorder.end(halt)
            break
        recorder.end()
        if recorder.is_over:
            break
    return recorder.records


class Task(L.LightningModule):
    def __init__(self, trainee):
        super().__init__()
        self.model = trainee.model
        self.trainee = trainee

    def training_step(self, batch):
        return self.trainee.loss(self.trainee.features(batch), batch)

    def configure_optimizers(self):
        return self.trainee.optimizer()


class Recording(L.Callback):
    def __init__(self, recorder):
        # Out of the guard's sight, which takes the NaNs of a bad step out of a callback's own objects.
        self.begin = unseen(recorder.begin)
        self.end = unseen(recorder.end)
        self.is_over = unseen(lambda: recorder.is_over)

    def on_train_batch_start(self, trainer, task, batch, index):
        if not is_replaying() and index % trainer.accumulate_grad_batches == 0:
            self.begin()

    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        if not is_replaying() and (index + 1) % trainer.accumulate_grad_batches == 0:
            self.end()
            trainer.should_stop = self.is_over()


def in_lightning(trainee, windows, policy):
    guard = GradGuard(policy)
    recorder = Recorder(trainee, guard)
    batches = [batch for window in windows for batch in window]
    try:
        fit(Task(trainee), batches, guard, Recording(recorder), accumulate_grad_batches=trainee.program.accumulates)
    except TrainingHalted as halt:
        recorder.end(halt)
    return recorder.records


@cache
def policy_of(preset):
    return load_policy(load_policy(preset).model_dump(exclude_unset=True) | {"reproducers": False})


def without_reports():
    """Turns off patches and logs, which are slow and have tests of their own."""

    def ignore(*arguments):
        pass

    silenced = dict.fromkeys(["incident", "progress", "close"], ignore)
    return patch.multiple(Reporter, with_fix=lambda self, incident: incident, **silenced)


def run_guarded(program):
    """Returns a record of each step. The guard has stopped listening by then, so it never hears the oracle."""
    windows = program.windows()
    loop = in_lightning if program.loop == "Lightning" else in_own_loop
    try:
        return loop(Trainee(program), windows, policy_of(program.preset))
    finally:
        this_threads_listener().reset()
