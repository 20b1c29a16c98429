"""Find the Python state that a step can reach, from its modules, its closure and the variables that its code names.

Copying all of it on each step would cost too much, since a script names its whole data set. So an ordinary snapshot
copies what is small and near, and whatever steps have been seen to write. A thorough one looks further, and teaches the
ordinary ones: the first few steps take one, and so does each bad step.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import chain
from operator import call, itemgetter
from typing import Any
from weakref import ref

import torch
from torch import Tensor, UntypedStorage, nn

from gradguard import _torch
from gradguard.state.metrics import declared_states, is_metric
from gradguard.state.python.code import UserCode, framework_attributes, is_a_wrapper
from gradguard.state.python.copies import TensorCopy, Trainable
from gradguard.state.python.library_objects import ATOMS
from gradguard.state.python.pieces import Change, Item, Place
from gradguard.state.python.saving import save_gradient
from gradguard.state.python.search import OUTSIDE, Search
from gradguard.state.python.snapshot import Namespace, PythonState, holds_tensors
from gradguard.state.python.stamps import UserHooks
from gradguard.state.python.surroundings import Surroundings
from gradguard.tensors import is_dense

_SETTINGS = frozenset({"_hparams", "_hparams_initial", "config"})
"""Nearly every model has such an attribute, and nearly no step writes to it. It counts once one has."""
HOOKS = Place(None, "the model's hooks", False)
_FROZEN = Place(None, "requires_grad", False)
_STRAY = Place(None, "a tensor that the step writes", False)


class Depth(Enum):
    """How far a snapshot looks."""

    ORDINARY = auto()
    THOROUGH = auto()
    LEARNING = auto()
    """Thorough, and with copies of the tensors that a step may yet turn out to write."""


# Looking up a member is slow, and this is asked on each step.
_LEARNING = Depth.LEARNING
_THOROUGH = (Depth.THOROUGH, Depth.LEARNING)


class Finder:
    """Takes the snapshots of one model's Python state, and remembers where its steps write."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.code = UserCode()
        self.accumulates = False
        """Whether a step has had several batches. A hook may change a setting between two of them."""
        self.written: set[Place] = set()
        """Where steps have been seen to write, and the places on the way there."""
        self.surroundings = Surroundings(self.code, self.written)
        self.missed: set[Place] = set()
        """Those of them for want of which a step was skipped. They are worth a copy even if that is slow."""
        self._strays: set[ref[UntypedStorage]] = set()
        """The memory of tensors that steps write, and that no search finds."""
        self.optimized: dict[int, Tensor] = {}
        """The weights whose values and gradients the loop looks after, by `id`."""
        self._optimized_list: list[Tensor] = []
        self.inspect_model()

    def leave_to_the_loop(self, parameters: list[Tensor]) -> None:
        """Keep the weights that the step trains out of snapshots. Call before a first pass."""
        known = self._optimized_list
        if len(parameters) != len(known) or (parameters and parameters[0] is not known[0]):
            self._optimized_list = parameters
            self.optimized = {id(weight): weight for weight in parameters}
            self._sizes = [-1]  # so that the next snapshot inspects the model again

    def inspect_model(self) -> None:
        """Work out once what each snapshot needs. Call when the model's modules have changed."""
        modules = dict(self._model.named_modules())
        self._list_attributes(modules)
        self._modules = [*modules.values()]
        kinds = dict.fromkeys(kind for module in self._modules for kind in type(module).__mro__)
        self._classes = [kind for kind in kinds if self.code.defines(kind) and any(self.code.reach_of(kind))]

        named = self._named_weights = dict(self._model.named_parameters())
        weights = self._weights = [*named.values()]
        self._module_hooks = [table for module in self._modules for table in _torch.hook_tables(module)]
        self._inspect_roots()
        self._unoptimized = [
            (weight, Place(None, f"{name}.grad", True))
            for name, weight in named.items()
            if self.optimized and id(weight) not in self.optimized
        ]
        self.passed_over = {id(part): part for part in (*modules.values(), *weights)}
        """The model's own modules and weights, which a search does not enter."""
        self.weights_memory = {
            weight.data_ptr() for weight in weights if not nn.parameter.is_lazy(weight) and is_dense(weight)
        }

    def _list_attributes(self, modules: dict[str, nn.Module]) -> None:
        """Sort the modules and their attributes by how a snapshot saves them."""
        self._own: list[Namespace] = []
        """Modules whose attributes each snapshot copies."""
        self._layers: list[Namespace] = []
        """Torch's own layers, whose attributes are copied again only when a setting has changed."""
        self._attributes: list[tuple[dict[str, Any], str, Place]] = []
        """Those that each snapshot searches from."""
        self._settings: list[tuple[dict[str, Any], str, Place]] = []
        """Those that only a thorough one searches from."""
        for path, module in modules.items():
            is_a_stock_metric = is_metric(module) and not self.code.defines(type(module))
            if not (is_a_stock_metric or is_a_wrapper(module)):
                self._inspect_module(module, Place(None, path or type(module).__name__, True))

        self._namespaces = self._own + self._layers
        self._dicts = [attributes for attributes, _, _ in self._namespaces]
        self._own_dicts = self._dicts[: len(self._own)]
        self._layer_dicts = self._dicts[len(self._own) :]
        self._readers = [itemgetter(*(name for name in table if name[0] != "_")) for table in self._layer_dicts]
        self._layer_settings: list[Any] = []
        self._layer_copies: list[dict[str, Any]] = []
        self._sizes = [*map(len, self._dicts)]
        """A change in these shows that a module has gained or lost an attribute."""

    def _inspect_roots(self) -> None:
        """List the classes, hooks and callbacks that searches start from.

        Nothing shows cheaply that a hook has been added, so each thorough snapshot looks again.
        """
        self._hook_tables = [*self._module_hooks, *_torch.gradient_hook_tables(self._weights)]
        self._roots = [*self._classes, *(hook for table in self._hook_tables for hook in table.values())]
        self._roots += self.surroundings.written_callbacks()
        self.surroundings.find_weights_with_attributes(self._named_weights)

    def _inspect_module(self, module: nn.Module, place: Place) -> None:
        attributes = vars(module)
        ignored = framework_attributes(module)
        if is_metric(module):  # `SavedMetric` has the rest
            ignored |= declared_states(module) | self.code.foreign_attributes(type(module))
        if _is_stock(module):
            self._layers.append((attributes, place, ignored))
            return
        self._own.append((attributes, place, ignored))
        for name in sorted(attributes.keys() - ignored - {"training"}):
            own = Place(place, name, True)
            is_inert = own not in self.written and (name in _SETTINGS or self.code.is_stateless(attributes[name]))
            (self._settings if is_inert else self._attributes).append((attributes, name, own))

    def snapshot(self, roots: Sequence[Any], depth: Depth = Depth.ORDINARY, modules_only: bool = False) -> PythonState:
        """Save the Python state that a step can reach.

        `roots` are what the step runs besides the model, such as its closure.
        """
        is_thorough = depth in _THOROUGH
        if [*map(len, self._dicts)] != self._sizes or depth is _LEARNING:
            self.inspect_model()
        elif is_thorough:
            self._inspect_roots()

        # This runs on every step, so it stays in one function. First, shallow copies of the modules' attributes.
        settings = [*map(call, self._readers, self._layer_dicts)]
        if settings != self._layer_settings:  # which is quicker to see than torch's own layers are to copy
            self._layer_settings = settings
            self._layer_copies = [*map(dict.copy, self._layer_dicts)]
        copies = [*map(dict.copy, self._own_dicts), *self._layer_copies]
        state = PythonState([Trainable(self._weights, _FROZEN)], self._namespaces, copies)

        # Then whatever those attributes and the roots lead to.
        values = []
        starts = self._attributes + self._settings if is_thorough else self._attributes
        for attributes, name, place in starts:
            if type(value := attributes.get(name)) not in ATOMS:
                values.append((value, place))
        roots = () if modules_only else (*roots, *self._roots)
        surroundings = self.surroundings
        if self.accumulates and not is_thorough:  # first, since a later piece of the same object takes its place
            state.found += surroundings.settings((table.get(name), place) for table, name, place in self._settings)
        if values or roots or self._unoptimized or is_thorough or surroundings.has_written_hosts:
            search = Search(self, state, is_thorough, depth is _LEARNING)
            for weight, place in self._unoptimized:
                if weight.requires_grad and not nn.parameter.is_lazy(weight):
                    save_gradient(state, search.allowance, weight, place)
            search.run(values)  # first, so that what is on a module counts as on it however else it is reached
            search.run((root, OUTSIDE) for root in roots)
            if depth is _LEARNING:
                surroundings.read_code([*self._modules, *search.all_but_data()])
                surroundings.find_weights_with_attributes(self._named_weights)
            if is_thorough:
                self._search_the_surroundings(search)
            else:
                search.run_late(surroundings.hosts(only_written=True) if surroundings.has_written_hosts else ())

        if self._strays and not modules_only:
            memories = filter(None, (reference() for reference in self._strays))
            state.found += [TensorCopy(_bytes_of(memory), _STRAY) for memory in memories]
        return state

    def _search_the_surroundings(self, search: Search) -> None:
        """Add the callbacks and the framework's objects, for a thorough snapshot."""
        surroundings = self.surroundings
        callbacks = [(callback, OUTSIDE) for callback in surroundings.callbacks]
        if surroundings.names_a_way_to_callbacks():
            search.run(callbacks)
        search.run_late(surroundings.hosts(only_written=False))
        search.run(callbacks)  # for what their own hooks write. Their data sets are then left out

    def hook_ids(self) -> list[int]:
        """The ids of all the model's hooks, cheaply enough for each batch."""
        return [*chain(*self._tables_in_use())]

    def users_hook_ids(self) -> list[int]:
        return [hook_id for table in self._tables_in_use() for hook_id in UserHooks(table, HOOKS).value]

    def _tables_in_use(self) -> list[dict[int, Any]]:
        return [*filter(None, self._module_hooks), *_torch.gradient_hooks_in_use(self._weights)]

    def hooks(self) -> PythonState:
        """A snapshot of which of the user's hooks the model has."""
        return PythonState([UserHooks(table, HOOKS) for table in self._hook_tables], [], [])

    def learn_from(self, changes: Iterable[Change]) -> None:
        """Have later snapshots copy the places of these changes."""
        for change in changes:
            place = change.before.place
            # What is added to a list can be taken off without a copy, so there only the way to it matters.
            self.learn(place.parent if change.only_appends and place.name is not None else place)

    def learn_settings_from(self, changes: Iterable[Change]) -> None:
        """The same for what was written between two batches.

        Only numbers count: a copy of a hook's tensors would be dear.
        """
        names = self.surroundings.names
        for before, after in changes:
            is_read = any(place.is_on_module or place.name in names for place in before.place.lineage())
            if is_read and isinstance(after, Item) and type(after.value) in ATOMS:
                self.learn(before.place)

    def learn_strays(self, memories: Iterable[UntypedStorage]) -> None:
        """Have later snapshots copy this memory, for as long as it lives."""
        self._strays = {*(stray for stray in self._strays if stray() is not None), *map(ref, memories)}

    def learn(self, place: Place | None) -> None:
        """Copy what is at this place in each snapshot from now on."""
        if place is not None and not self.written.issuperset(place.lineage()):
            self.written.update(place.lineage())
            self._sizes = [-1]  # so that the next snapshot inspects the model again


def _bytes_of(storage: UntypedStorage) -> Tensor:
    """A tensor over all of this memory."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_stock(module: nn.Module) -> bool:
    """One of torch's own layers, with only the settings that its class declares."""
    kinds = type(module).__mro__
    declared = {
        name for kind in kinds for key in ("__constants__", "__annotations__") for name in vars(kind).get(key, ())
    }
    return kinds[0].__module__.startswith("torch.nn.modules.") and all(
        (name[0] == "_" or name in declared) and not holds_tensors(value) for name, value in vars(module).items()
    )
