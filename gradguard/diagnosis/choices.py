"""Follow what bad values have chosen in a pass, to a gradient or out to Python. A metric alone steers nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard.diagnosis.made_up_labels import MadeUpLabels
from gradguard.diagnosis.operations import family
from gradguard.diagnosis.python_reads import Fate, fate_of_this_read
from gradguard.diagnosis.sites import call_site, is_called_by_a_trainer
from gradguard.ops import all_finite
from gradguard.records.incident import Site
from gradguard.tensors import flattened, floats_in, is_dense

_BRANCHES = family("bool is_nonzero")
READS = family("numpy array tolist python_float")
"""These can hand a NaN to Python, as `item` can."""
_INTEGER_READS = family("int index")
_SIZE_BY_VALUE = family("nonzero argwhere unique unique_consecutive masked_select")
"""Python reads a size unheard."""


class Choices:
    """Follows choices through one pass, and notes the first that steers it.

    A choice is a result that a bad value has decided, such as the `argmax` of a row with a NaN. It is known by the site
    of the call that made it, and whatever is computed from it counts as chosen too.
    """

    def __init__(self) -> None:
        self._by_memory: WeakKeyDictionary[UntypedStorage, Site] = WeakKeyDictionary()
        """The choice that each memory's values depend on."""
        self._for_this_step: WeakSet[UntypedStorage] = WeakSet()
        """Memory that must not count as chosen for good, as a weight or a data set must not for one chosen row."""
        self.made_up_labels = MadeUpLabels()
        self._idle_node: int | None = None
        """The number of the next autograd node, as it was between passes."""
        self._in_python: Site | None = None
        """The first bad value or choice that Python has read and kept."""
        self._first_later_node = 0
        """The number of the first autograd node made after that read."""
        self._may_divide_by_it = False
        """Whether what Python has kept may be a count."""
        self._scalings: set[int] = set()
        """The numbers of those later autograd nodes that only scale the loss."""
        self._earlier: tuple[Site, int] | None = None
        """A choice that steered an earlier step, and the number of the first autograd node after that step."""
        self.steering: Site | None = None
        """The first choice that a gradient, or a branch in Python, depends on."""
        self.on_branch: Callable[[], object] | None = None
        """Told at once of a branch, which may leave out a backward pass or change the clipping after the last."""

    def __bool__(self) -> bool:
        """Whether it must see every call from now on."""
        return bool(self._by_memory or self.made_up_labels) or self._in_python is not None

    def begin_between_passes(self) -> None:
        """Note that no pass is running, in a loop that is heard all the time.

        Until that loop builds a graph, any loss that it reads is an earlier one.
        """
        self._idle_node = _torch.next_node_number()

    def for_the_next_step(self) -> Choices:
        """What lasts in a loop that is heard all the time: chosen indices, and graphs that were built on a choice."""
        later = Choices()
        later._by_memory.update({key: site for key, site in self._by_memory.items() if key not in self._for_this_step})
        choice = self.steering or self._in_python
        later._earlier = (choice, _torch.next_node_number()) if choice else self._earlier
        return later

    def see_graph(self, nodes: Iterable[Node]) -> None:
        """Count a backward pass as steered if part of its graph was built during an earlier, steered step.

        Two networks that choose each other's samples step in turn, on losses that were built together.
        """
        if self._earlier is not None:
            choice, first_later_node = self._earlier
            if any(_torch.node_number(node) < first_later_node for node in nodes if node.next_functions):
                self._steer(choice)

    def add(self, choice: Site, outputs: list[Tensor]) -> None:
        """Mark a call's results as chosen. One that requires a gradient steers the pass at once."""
        if outputs and choice.op in _SIZE_BY_VALUE:
            self._keep_in_python(choice)
        for output in outputs:
            if output.requires_grad:
                self._steer(choice)
            if (memory := output.untyped_storage()) not in self._by_memory:
                self._by_memory[memory] = choice
                if output.requires_grad or _torch.base_of(output) is not output:
                    self._for_this_step.add(memory)

    def _steer(self, choice: Site) -> None:
        self.steering = self.steering or choice

    def _branch(self, choice: Site) -> None:
        """Note that Python has branched on a choice."""
        self._steer(choice)
        if self.on_branch is not None:
            self.on_branch()

    def see(self, op: str, arguments: Any, results: Any) -> None:
        """Pass the choices among a call's operands on to its results."""
        operands = dense_in(arguments)
        outputs = dense_in(results)
        choice = self._choice_among(operands) or self.made_up_labels.counted_by(op, operands, outputs)
        if outputs:
            if choice:
                self.add(choice, outputs)
                selects_by_mask = op == "getitem" and any(index.dtype is torch.bool for index in operands[1:])
                if op in _SIZE_BY_VALUE or selects_by_mask:
                    self._keep_in_python(choice)
            if self._in_python and (node := outputs[0].grad_fn) and self._only_scales(op, arguments):
                self._scalings.add(_torch.node_number(node))
        elif choice and op in _BRANCHES:
            self._branch(choice)
        elif op in READS or op in _INTEGER_READS:
            self._see_read(op, operands, _is_not_finite(results))

    def see_item(self, tensor: Tensor, value: Any) -> None:
        """Note that `item` has handed Python this value of the tensor."""
        self._see_read("item", dense_in(tensor), _is_not_finite(value))

    def see_script(self, arguments: Any, results: Any) -> None:
        """Note a call of TorchScript. It cannot be seen into, so a result that hides a bad operand counts as chosen."""
        operands = floats_in(arguments)
        choice = self._choice_among(dense_in(arguments))
        if choice is None and all_finite(operands):
            return
        site = choice or call_site("TorchScript")
        # Only a NaN counts here, since an infinity may be a mask.
        hides_a_nan = choice is not None or any(operand.isnan().any() for operand in operands)
        outputs = dense_in(results)
        chosen = [
            output for output in outputs if not output.is_floating_point() or (hides_a_nan and all_finite(output))
        ]
        self.add(site, chosen)
        if any(isinstance(result, int | float) for result in flattened(results)):
            self._see_read("TorchScript", dense_in(arguments), is_bad=True)

    def see_backward(self, roots: Any) -> None:
        """Count a backward pass as steered if its loss has grown since Python kept a bad value or a choice.

        Whatever has joined the loss since then may have been chosen by that.
        """
        if self._in_python and any(self._was_built_later(root.grad_fn) for root in dense_in(roots)):
            self._steer(self._in_python)

    def _was_built_later(self, node: Node | None) -> bool:
        """Whether it was made after Python kept a bad value. One that only scales is judged by what it scales."""
        if node is None or not node.next_functions:
            return False
        number = _torch.node_number(node)
        if number < self._first_later_node:
            return False
        return number not in self._scalings or any(self._was_built_later(child) for child, _ in node.next_functions)

    def _see_read(self, op: str, tensors: list[Tensor], is_bad: bool) -> None:
        """If Python has read a choice or a bad value from these tensors, act on what the source does with it."""
        choice = self._choice_among(tensors) or self.made_up_labels.cast_among(tensors)
        is_a_choice = choice is not None
        if choice is None and is_bad and not self._are_earlier_losses(tensors):
            choice = call_site(op)
        if choice is None:
            return
        # An infinity may have merely overflowed, so a test that finds one is an accident too.
        has_an_infinity = any(tensor.isinf().any() for tensor in floats_in(tensors))
        fate = fate_of_this_read(may_be_tested=not (is_a_choice or has_an_infinity))
        if fate is Fate.DECIDES:
            self._branch(choice)
        elif fate is not Fate.SHOWN:
            self._keep_in_python(choice, may_be_a_count=is_a_choice or fate is Fate.TRAINED)

    def _keep_in_python(self, choice: Site, may_be_a_count: bool = True) -> None:
        """Note that Python holds on to a choice, where it can no longer be followed."""
        self._may_divide_by_it |= may_be_a_count
        if self._in_python is None:
            self._in_python = choice
            self._first_later_node = _torch.next_node_number()

    def _are_earlier_losses(self, tensors: list[Tensor]) -> bool:
        """Whether these are an earlier pass's losses, read between passes.

        They must require gradients: a score that is computed without, before the pass, may well choose its samples.
        """
        return _torch.next_node_number() == self._idle_node and all(tensor.requires_grad for tensor in tensors)

    def _choice_among(self, tensors: list[Tensor]) -> Site | None:
        return next(filter(None, (self._by_memory.get(tensor.untyped_storage()) for tensor in tensors)), None)

    def _only_scales(self, op: str, arguments: Any) -> bool:
        """Whether it divides by a number of batches, or is a trainer's own work on the loss."""
        divides_by_an_integer = op == "div" and type(flattened(arguments)[-1]) is int
        return (divides_by_an_integer and not self._may_divide_by_it) or is_called_by_a_trainer()


def _is_not_finite(read: Any) -> bool:
    """Whether a number, a list or an array that a call has handed to Python holds a NaN or an infinity."""
    if isinstance(read, float):
        return not math.isfinite(read)
    if not isinstance(read, list | np.ndarray):
        return False
    values = np.asarray(read)
    return values.dtype.kind in "fc" and not np.isfinite(values).all()


def dense_in(values: Any) -> list[Tensor]:
    """The dense tensors among nested values."""
    return [*filter(is_dense, flattened(values))]
