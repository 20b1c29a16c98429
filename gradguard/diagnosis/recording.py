"""Record the calls of a forward pass that depend on a leaf, so that they can be evaluated again at another point.

The recording holds the calls, their constants and the leaves. Of the activations it keeps only the outputs of the
latest layers, so that an evaluation seldom has to begin at the first one.
"""

from __future__ import annotations

import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradguard import _torch
from gradguard.diagnosis.invocation import Heard, is_pointwise, runs_the_users_code
from gradguard.state.random_streams import RandomStreams
from gradguard.tensors import flattened, is_dense, mapped

_LAYER = re.compile(r"linear$|conv|matmul|mm$|einsum|embedding|lstm|gru|rnn_|multi_head_attention")
_DRAW = re.compile(r"dropout|attention|rand|normal_?$|uniform|bernoulli|multinomial|gumbel|rrelu|lstm|gru|rnn_")
_STRAIGHT_THROUGH = re.compile(r"fake_quant|gumbel")
"""Their gradients pass where their values stand still, so a second evaluation would show nothing."""
_READS_THE_GRADIENT = frozenset({"register_hook", "retain_grad"})
_DECAYS = frozenset({"exp", "exp2", "sigmoid", "softmax"})
"""Recorded even on constants: a zero of theirs has underflowed, and float64 may show a slope that it hides."""
_READERS = "gradguard readers"
_MOST_KEPT = 8
_MOST_ENTRIES = 50_000

_Layout = tuple[object, ...]


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Value:
    """A tensor of the pass."""

    maker: Entry | None
    """None for a leaf, a constant, or the result of a call that was not heard."""
    index: int
    """Among its maker's results."""
    seed: int
    """The same for two values that the same calls made from the same tensors."""
    requires_grad: bool
    moves: bool = True
    """Whether it depends on a leaf, even if only through `detach` or a comparison."""
    is_activation: bool = False
    """Whether it depends on some node of the graph, and not on leaves alone."""
    is_detached: bool = False
    """Whether it is a float that depends on a leaf, and that autograd takes for a constant."""
    kept: Tensor | None = None
    """The tensor itself, while the recording holds it. It is good only as long as it has this version."""
    version: int = 0

    def keep(self, tensor: Tensor) -> None:
        self.kept = tensor.detach()
        self.version = _torch.version(self.kept)

    @property
    def is_at_hand(self) -> bool:
        """Whether the tensor is kept, and has not been edited since."""
        return self.kept is not None and is_dense(self.kept) and _torch.version(self.kept) == self.version

    @property
    def has_unheard_maker(self) -> bool:
        return self.maker is None and self.requires_grad and self.is_activation

    def __repr__(self) -> str:
        return f"<{self.seed}>"


@dataclass(eq=False)
class Entry:
    """A call, with a `Value` in place of each tensor."""

    order: int
    op: str
    function: Callable[..., Any] | None
    """None if it cannot run again: the user's code may have side effects, and a surrogate gradient has no function."""
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    operands: list[Value]
    edits: list[Entry]
    """The latest calls that wrote to its operands' memory."""
    has_grad: bool
    streams: RandomStreams | None = None
    edges: list[tuple[int, int] | None] = field(default_factory=list)
    """Only at a site of the plan: for each operand that a node made, that node's number and which output it is."""
    shields_its_operands: bool = False
    """Whether a later layer leaves the kept values behind this call alone."""

    def forget(self) -> None:
        """Let go of all that it refers to. It can then not run again."""
        self.function = None
        self.arguments = (), {}
        self.operands = []
        self.edits = []


class Recording:
    """The recorded calls of a pass. Call `before` and `after` around each op.

    A call lives as long as some tensor that depends on it.
    """

    def __init__(self) -> None:
        self._values = WeakIdKeyDictionary()
        self._views: WeakKeyDictionary[UntypedStorage, dict[_Layout, ref[Value]]] = WeakKeyDictionary()
        """The values that require a gradient, by their memory and their layout in it."""
        self._edits: WeakKeyDictionary[UntypedStorage, Entry] = WeakKeyDictionary()
        """The latest call that wrote to each memory."""
        self._weights: WeakSet[UntypedStorage] = WeakSet()
        self._entries: WeakSet[Entry] = WeakSet()
        self._kept: deque[ref[Value]] = deque()
        """The outputs of the latest layers, oldest first."""
        self._numbers = count()

    def note_weights(self, weights: Iterable[Tensor]) -> None:
        """Register the weights, so that `weight.data` is known even before the weight itself is used."""
        for weight in weights:
            if weight.requires_grad and not nn.parameter.is_lazy(weight):
                self.value_of(weight)

    def value_of(self, tensor: Tensor) -> Value:
        """The value that stands for a tensor. One that is unknown, or was changed unheard, gets a new value."""
        value = self._values.get(tensor)
        if value is not None and (value.maker is not None or self._is_current(value, tensor)):
            return value
        if value is None and (source := self._source_of_data(tensor)):
            entry = Entry(next(self._numbers), "detach", Tensor.detach, ((source,), {}), [source], [], False)
            value = self._values[tensor] = Value(entry, 0, source.seed, False, is_activation=source.is_activation)
            value.is_detached = True
            return value
        has_maker = tensor.grad_fn is not None
        needs_grad = tensor.requires_grad
        value = Value(None, 0, next(self._numbers), needs_grad, moves=needs_grad, is_activation=has_maker)
        if is_dense(tensor):
            value.keep(tensor)
            if isinstance(tensor, nn.Parameter):
                self._weights.add(tensor.untyped_storage())
        self._register(tensor, value)
        return value

    def edits_of(self, tensors: list[Tensor]) -> list[Entry]:
        """The latest calls that wrote to these tensors' memory."""
        if not self._edits:
            return []
        latest = (self._edits.get(tensor.untyped_storage()) for tensor in tensors if is_dense(tensor))
        return [entry for entry in latest if entry is not None]

    def before(self, heard: Heard, is_at_a_site: bool) -> Entry | None:
        """Record a call that is about to run, and return its entry for `after`. None if it need not be recorded."""
        if heard.op in _READS_THE_GRADIENT:
            _note_reader(heard.tensors[0])
            return None
        if not self._is_wanted(heard):
            return None
        if heard.target is not None:
            self._save_from_edit(heard.target)
        arguments = mapped(self._stand_in, (heard.args, heard.kwargs))
        operands = [argument for argument in flattened(arguments) if isinstance(argument, Value)]
        is_whole = len(operands) == len(heard.tensors)
        function = _repeatable(heard) if is_whole and not self._has_a_surrogate_gradient(heard) else None
        edits = self.edits_of(heard.tensors)
        entry = Entry(next(self._numbers), heard.op, function, arguments, operands, edits, torch.is_grad_enabled())
        if _matches(_DRAW, heard.op):
            entry.streams = RandomStreams({tensor.device for tensor in heard.tensors if not tensor.is_cpu}, ())
        if is_at_a_site:
            entry.edges = [*map(_numbered_edge, heard.tensors)]
            entry.shields_its_operands = True
        self._count(entry)
        return entry

    def after(self, entry: Entry, heard: Heard, result: Any) -> None:
        """Give a recorded call's results their values, and keep those that end a layer."""
        is_activation = any(operand.is_activation for operand in entry.operands)
        if heard.target is not None:
            self._edits[heard.target.untyped_storage()] = entry
            self.value_of(heard.target).is_activation |= is_activation
            return
        outputs = [(index, output) for index, output in enumerate(flattened(result)) if isinstance(output, Tensor)]
        if heard.op != "requires_grad_":  # any other call that returns its operand has left it as it was
            outputs = [
                (index, output) for index, output in outputs if not any(output is tensor for tensor in heard.tensors)
            ]
        if not outputs:
            return
        ends_a_layer = entry.function is None or _is_layer(heard)
        if ends_a_layer:
            _release_behind(entry)
        seed = zlib.crc32(f"{entry.op}{entry.arguments}".encode()) if entry.function else entry.order
        for index, output in outputs:
            needs_grad = output.requires_grad
            value = Value(entry, index, seed + index, needs_grad, is_activation=is_activation or needs_grad)
            value.is_detached = not needs_grad and (output.is_floating_point() or output.is_complex())
            self._register(output, value)
            if ends_a_layer and is_dense(output) and not _torch.saved_tensors_are_hooked():
                self._keep_for_now(value, output)

    def _is_wanted(self, heard: Heard) -> bool:
        """Whether to record a call.

        Calls on constants are left out. So are validation and weight averaging, which would hold much memory.
        """
        if heard.op == "deepcopy":  # its result is a new leaf, and its other argument holds half-made objects
            return False
        target = heard.target
        if target is not None and (isinstance(target, nn.Parameter) or target.untyped_storage() in self._weights):
            return False
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in heard.tensors):
            return True
        if heard.op in _DECAYS and target is None and torch.is_grad_enabled():
            return True
        moving = [tensor for tensor in heard.tensors if self._moves(tensor)]
        values = [*map(self.value_of, moving)]
        if any(value.is_activation for value in values):
            return True
        if target is not None:
            return any(tensor is target for tensor in moving)
        are_weights = all(is_dense(tensor) and tensor.untyped_storage() in self._weights for tensor in moving)
        return bool(moving) and (is_pointwise(heard.op) or not are_weights)

    def _has_a_surrogate_gradient(self, heard: Heard) -> bool:
        """Whether a call's gradient is not the slope of its value.

        That is so of a quantizer, and of an edit that is hidden from autograd, such as `x.data.round_()`.
        """
        target = heard.target
        if target is None or (target.requires_grad and torch.is_grad_enabled()):
            return _matches(_STRAIGHT_THROUGH, heard.op)
        return target.untyped_storage() in self._views

    def _moves(self, tensor: Tensor) -> bool:
        """Whether a tensor depends on a leaf."""
        if tensor.requires_grad:
            return True
        value = self._values.get(tensor) or self._source_of_data(tensor)
        return value is not None and value.moves

    def _register(self, tensor: Tensor, value: Value) -> None:
        self._values[tensor] = value
        if value.requires_grad and is_dense(tensor):
            self._views.setdefault(tensor.untyped_storage(), {})[_layout_of(tensor)] = ref(value)

    def _source_of_data(self, tensor: Tensor) -> Value | None:
        """The value whose `data` this tensor is, if any. `x.data` is no call, and is known only by its memory."""
        if tensor.requires_grad or not is_dense(tensor) or not (views := self._views.get(tensor.untyped_storage())):
            return None
        source = views.get(_layout_of(tensor))
        return None if source is None else source()

    def _stand_in(self, argument: Any) -> Any:
        return self.value_of(argument) if isinstance(argument, Tensor) else argument

    def _is_current(self, value: Value, tensor: Tensor) -> bool:
        """Whether a value with no maker still stands for its tensor, which has changed only through recorded calls."""
        if value.kept is None or not is_dense(tensor) or (value.moves and tensor.untyped_storage() in self._edits):
            return True
        is_same_memory = value.kept.untyped_storage() is tensor.untyped_storage()
        return is_same_memory and value.is_at_hand and value.requires_grad == tensor.requires_grad

    def _save_from_edit(self, target: Tensor) -> None:
        """Copy a kept tensor before its first edit, so that an evaluation can start from what it was."""
        value = self.value_of(target)
        value.moves = True
        if value.kept is not None and value.is_at_hand and target.untyped_storage() not in self._edits:
            value.keep(value.kept.clone())

    def _keep_for_now(self, value: Value, tensor: Tensor) -> None:
        """Keep a layer's output, and let go of the oldest if too many are kept."""
        value.keep(tensor)
        self._kept = deque(weak for weak in self._kept if (older := weak()) and older.kept is not None)
        self._kept.append(ref(value))
        if len(self._kept) > _MOST_KEPT and (oldest := self._kept.popleft()()):
            oldest.kept = None

    def _count(self, entry: Entry) -> None:
        """Count an entry, and forget all others once there are too many.

        A running total depends on every call so far, and a loop may go on without a step for ever.
        """
        if len(self._entries) >= _MOST_ENTRIES:
            for older in list(self._entries):
                older.forget()
            self._entries.clear()
        self._entries.add(entry)


def _layout_of(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def is_read_at(edge: _torch.Edge) -> bool:
    """Whether the user's code sees the gradient there, through a hook or `retain_grad`."""
    node: Any = edge[0]
    return edge[1] in node.metadata.get(_READERS, ())


def _note_reader(tensor: Tensor) -> None:
    """Note on a tensor's node that the user's code will see its gradient, for `is_read_at`."""
    node: Any = tensor.grad_fn
    if node is not None:
        node.metadata.setdefault(_READERS, set()).add(tensor.output_nr)


def _numbered_edge(tensor: Tensor) -> tuple[int, int] | None:
    return None if tensor.grad_fn is None else (_torch.node_number(tensor.grad_fn), tensor.output_nr)


def _repeatable(heard: Heard) -> Callable[..., Any] | None:
    """The function with which to run a call again, or None if that is not safe."""
    if runs_the_users_code(heard.op) or heard.kwargs.get("generator") is not None:
        return None
    return _tensors_among if heard.op.endswith(".apply") else heard.function


def _tensors_among(*arguments: Any) -> list[Tensor]:
    return [argument for argument in arguments if isinstance(argument, Tensor)]


def _is_layer(heard: Heard) -> bool:
    """Whether a call applies a weight to something else, as `linear` does.

    A weight's product with itself is no layer: distances are made of that, and its rounding may put one at 0.
    """
    if not (_matches(_LAYER, heard.op) and any(isinstance(tensor, nn.Parameter) for tensor in heard.tensors)):
        return False
    return len({id(_torch.base_of(tensor)) for tensor in heard.tensors}) > 1


@cache
def _matches(pattern: re.Pattern[str], op: str) -> bool:
    return bool(pattern.search(op))


def _release_behind(layer: Entry) -> None:
    """Let go of the outputs of the layers that feed this one."""
    pending = [] if layer.shields_its_operands else [layer]
    while pending:
        entry = pending.pop()
        entry.shields_its_operands = True  # so that no call is walked twice
        for value in entry.operands:
            if value.maker is not None:
                value.kept = None
                if not value.maker.shields_its_operands:
                    pending.append(value.maker)
