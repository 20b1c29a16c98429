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
    version: int = 0

    def keep(self, tensor: Tensor) -> None:
        self.kept = tensor.detach()
        self.version = _torch.version(self.kept)

    @property
    def is_at_hand(self) -> bool:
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
        self.function = None
        self.arguments = (), {}
        self.operands = []
        self.edits = []


class Recording:
    """A call lives as long as some tensor that depends on it."""

    def __init__(self) -> None:
        self._values = WeakIdKeyDictionary()
        self._views: WeakKeyDictionary[UntypedStorage, dict[_Layout, ref[Value]]] = WeakKeyDictionary()
        self._edits: WeakKeyDictionary[UntypedStorage, Entry] = WeakKeyDictionary()
        self._weights: WeakSet[UntypedStorage] = WeakSet()
        self._entries: WeakSet[Entry] = WeakSet()
        self._kept: deque[ref[Value]] = deque()
        self._numbers = count()

    def note_weights(self, weights: Iterable[Tensor]) -> None:
        """So that `weight.data` is known even before the weight itself is used."""
        for weight in weights:
            if weight.requires_grad and not nn.parameter.is_lazy(weight):
                self.value_of(weight)

    def value_of(self, tensor: Tensor) -> Value:
        value = self._values.get(tensor)
        if value is not None and (value.maker is not None or self._is_current(value, tensor)):
            return value
        if value is None and (source := self._source_of_data(tensor)):
            entry = Entry(next(self._numbers), "detach", Tensor.detach, ((source,), {}), [source], [], False)
            value = self._values[tensor] = Value(entry, 0, source.seed, False, is_activation=source.is_activation)
            value.is_detached = True
            return value
        has_maker = tensor.grad_fn is not None
        value = Value(None, 0, next(self._numbers), tensor.requires_grad, tensor.requires_grad, has_maker)
        if is_dense(tensor):
            value.keep(tensor)
            if isinstance(tensor, nn.Parameter):
                self._weights.add(tensor.untyped_storage())
        self._register(tensor, value)
        return value

    def edits_of(self, tensors: list[Tensor]) -> list[Entry]:
        if not self._edits:
            return []
        latest = (self._edits.get(each.untyped_storage()) for each in tensors if is_dense(each))
        return [entry for entry in latest if entry is not None]

    def before(self, heard: Heard, is_at_a_site: bool) -> Entry | None:
        """None for a call that need not be recorded."""
        if heard.op in _READS_THE_GRADIENT:
            _note_reader(heard.tensors[0])
            return None
        if not self._is_wanted(heard):
            return None
        if heard.target is not None:
            self._save_from_edit(heard.target)
        arguments = mapped(self._stand_in, (heard.args, heard.kwargs))
        operands = [each for each in flattened(arguments) if isinstance(each, Value)]
        is_whole = len(operands) == len(heard.tensors)
        function = _repeatable(heard) if is_whole and not self._has_a_surrogate_gradient(heard) else None
        edits = self.edits_of(heard.tensors)
        entry = Entry(next(self._numbers), heard.op, function, arguments, operands, edits, torch.is_grad_enabled())
        if _matches(_DRAW, heard.op):
            entry.streams = RandomStreams({each.device for each in heard.tensors if not each.is_cpu}, ())
        if is_at_a_site:
            entry.edges = [*map(_numbered_edge, heard.tensors)]
            entry.shields_its_operands = True
        self._count(entry)
        return entry

    def after(self, entry: Entry, heard: Heard, result: Any) -> None:
        is_activation = any(each.is_activation for each in entry.operands)
        if heard.target is not None:
            self._edits[heard.target.untyped_storage()] = entry
            self.value_of(heard.target).is_activation |= is_activation
            return
        outputs = [(index, each) for index, each in enumerate(flattened(result)) if isinstance(each, Tensor)]
        if heard.op != "requires_grad_":  # any other call that returns its operand has left it as it was
            outputs = [(index, each) for index, each in outputs if not any(each is own for own in heard.tensors)]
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
        """Calls on constants are not. Nor are validation and weight averaging, which would hold much memory."""
        if heard.op == "deepcopy":  # its result is a new leaf, and its other argument holds half-made objects
            return False
        target = heard.target
        if target is not None and (isinstance(target, nn.Parameter) or target.untyped_storage() in self._weights):
            return False
        if torch.is_grad_enabled() and any(each.requires_grad for each in heard.tensors):
            return True
        if heard.op in _DECAYS and target is None and torch.is_grad_enabled():
            return True
        moving = [each for each in heard.tensors if self._moves(each)]
        values = [*map(self.value_of, moving)]
        if any(each.is_activation for each in values):
            return True
        if target is not None:
            return any(each is target for each in moving)
        are_weights = all(is_dense(each) and each.untyped_storage() in self._weights for each in moving)
        return bool(moving) and (is_pointwise(heard.op) or not are_weights)

    def _has_a_surrogate_gradient(self, heard: Heard) -> bool:
        """As a quantizer has, and an edit that is hidden from autograd, such as `x.data.round_()`."""
        target = heard.target
        if target is None or (target.requires_grad and torch.is_grad_enabled()):
            return _matches(_STRAIGHT_THROUGH, heard.op)
        return target.untyped_storage() in self._views

    def _moves(self, tensor: Tensor) -> bool:
        if tensor.requires_grad:
            return True
        value = self._values.get(tensor) or self._source_of_data(tensor)
        return value is not None and value.moves

    def _register(self, tensor: Tensor, value: Value) -> None:
        self._values[tensor] = value
        if value.requires_grad and is_dense(tensor):
            self._views.setdefault(tensor.untyped_storage(), {})[_layout_of(tensor)] = ref(value)

    def _source_of_data(self, tensor: Tensor) -> Value | None:
        """`x.data` is no call, and is known only by its memory."""
        if tensor.requires_grad or not is_dense(tensor) or not (views := self._views.get(tensor.untyped_storage())):
            return None
        source = views.get(_layout_of(tensor))
        return None if source is None else source()

    def _stand_in(self, argument: Any) -> Any:
        return self.value_of(argument) if isinstance(argument, Tensor) else argument

    def _is_current(self, value: Value, tensor: Tensor) -> bool:
        """Of a value with no maker: whether the tensor has changed only through recorded calls."""
        if value.kept is None or not is_dense(tensor) or (value.moves and tensor.untyped_storage() in self._edits):
            return True
        is_same_memory = value.kept.untyped_storage() is tensor.untyped_storage()
        return is_same_memory and value.is_at_hand and value.requires_grad == tensor.requires_grad

    def _save_from_edit(self, target: Tensor) -> None:
        value = self.value_of(target)
        value.moves = True
        if value.kept is not None and value.is_at_hand and target.untyped_storage() not in self._edits:
            value.keep(value.kept.clone())

    def _keep_for_now(self, value: Value, tensor: Tensor) -> None:
        value.keep(tensor)
        self._kept = deque(each for each in self._kept if (older := each()) and older.kept is not None)
        self._kept.append(ref(value))
        if len(self._kept) > _MOST_KEPT and (oldest := self._kept.popleft()()):
            oldest.kept = None

    def _count(self, entry: Entry) -> None:
        """A running total depends on every call so far, and a loop may go on without a step for ever."""
        if len(self._entries) >= _MOST_ENTRIES:
            for each in list(self._entries):
                each.forget()
            self._entries.clear()
        self._entries.add(entry)


def _layout_of(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def is_read_at(edge: _torch.Edge) -> bool:
    """Whether the user's code sees the gradient there, through a hook or `retain_grad`."""
    node: Any = edge[0]
    return edge[1] in node.metadata.get(_READERS, ())


def _note_reader(tensor: Tensor) -> None:
    node: Any = tensor.grad_fn
    if node is not None:
        node.metadata.setdefault(_READERS, set()).add(tensor.output_nr)


def _numbered_edge(tensor: Tensor) -> tuple[int, int] | None:
    return None if tensor.grad_fn is None else (_torch.node_number(tensor.grad_fn), tensor.output_nr)


def _repeatable(heard: Heard) -> Callable[..., Any] | None:
    if runs_the_users_code(heard.op) or heard.kwargs.get("generator") is not None:
        return None
    return _tensors_among if heard.op.endswith(".apply") else heard.function


def _tensors_among(*arguments: Any) -> list[Tensor]:
    return [each for each in arguments if isinstance(each, Tensor)]


def _is_layer(heard: Heard) -> bool:
    """A weight's product with itself is none: distances are made of that, and its rounding may put one at 0."""
    if not (_matches(_LAYER, heard.op) and any(isinstance(each, nn.Parameter) for each in heard.tensors)):
        return False
    return len({id(_torch.base_of(each)) for each in heard.tensors}) > 1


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
