"""The guard for Hugging Face's `Trainer`. Nothing of transformers is loaded until there is a trainer to protect."""

from __future__ import annotations

import sys
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradguard.loops.huggingface.trainer_guard import TrainerGuard
    from gradguard.loops.request import Request
    from gradguard.policy import PolicyLike


def protect(trainer: Any, policy: PolicyLike = None) -> TrainerGuard:
    """Guard each later `train()` of a Hugging Face `Trainer`, or of a subclass such as TRL's.

    Args:
        trainer: It is changed in place. If it has a guard already, the new one takes its place.
        policy: A `Policy`, a mapping, a YAML path or a preset's name.
    """
    loaded = sys.modules.get("transformers.trainer")
    if loaded is None or not isinstance(trainer, loaded.Trainer):
        kind = trainer if isinstance(trainer, type) else type(trainer)
        prefix = "the class " if kind is trainer else ""
        raise TypeError(
            f"`protect` takes an instance of transformers.Trainer, got {prefix}"
            f"{kind.__module__}.{kind.__qualname__}. Under Lightning, use `Trainer(callbacks=[GradGuard()])`"
        )
    return _attach(trainer, policy, None)


def protect_all_trainers(request: Request) -> None:
    """From now on, a `Trainer` that starts to train without a guard is given the request's."""
    cls = sys.modules["transformers.trainer"].Trainer
    plain = cls.train

    @wraps(plain)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(trainer._inner_training_loop, _GuardedTrainingLoop):
            _attach(trainer, request.policy, request.log_dir)
        return plain(trainer, *args, **kwargs)

    cls.train = train


class _GuardedTrainingLoop(partial[Any]):
    """Stands in for `_inner_training_loop`, and is the one thing that stays on the trainer.

    A callback would not do, since none is told of an exception.
    """


def _attach(trainer: Any, policy: PolicyLike, log_dir: str | None) -> TrainerGuard:
    """Give the trainer a new guard, in place of any that it has."""
    from gradguard.loops.huggingface.trainer_guard import TrainerGuard  # torchmetrics would load transformers

    guard = TrainerGuard(policy, log_dir)
    present = trainer._inner_training_loop
    plain = present.args[-1] if isinstance(present, _GuardedTrainingLoop) else present
    trainer._inner_training_loop = _GuardedTrainingLoop(guard._train, trainer, plain)
    return guard
