"""Follow the NaNs that a product with a 0/1 mask was meant to remove, through the rest of the forward pass.

They stay NaN, so the user's code sees what it would without the guard. Beside each lies the value that it would have
had if the mask had given 0. Those values are put in place only at a backward pass from a loss that is still NaN, and
only if no kernel on the way could tell the difference, as those of `nanmean`, `nan_to_num`, `isnan` and `argmax` can.

A number that Python reads cannot be followed, and a NaN sends it down the wrong side of any threshold. In a replay it
gets the masked value at once, unless the function that reads it tests for NaN. A first pass must take the course that
it would unguarded, so there only text that decides nothing gets that value. In a loop with no replays, so does a
number that only goes to a log, or that decides nothing and is read from a loss, whose step is therefore bound to fail.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

from gradguard import _torch
from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Heard
from gradguard.diagnosis.operations import only_copies_a_shape
from gradguard.diagnosis.own_checks import callers_nan_test
from gradguard.diagnosis.python_reads import Fate, fate_of_this_read, this_read_is_of_a_loss
from gradguard.diagnosis.sites import calling_frame
from gradguard.tensors import flattened, floats_in, is_dense, is_dense_float, mapped

_READS = frozenset({"python_float", "format", "repr", "tolist", "numpy", "array"})
"""The calls that hand a tensor's values to Python."""
_MEANS = "torchmetrics.aggregation"
"""The module of the metrics that drop a NaN."""
_ULPS = 16


@dataclass(eq=False)
class Product:
    """One multiplication by a 0/1 mask that has let NaNs through."""

    call: Call
    unwanted: Tensor
    """Its NaNs at the mask's zeros."""
    seen_by: str | None = None
    """The first op whose result shows whether they were NaN or 0."""
    is_mended: bool = False


@dataclass
class _Held:
    """The values that are held ready for one storage, and the products that its NaNs come from."""

    values: Tensor
    """For a whole storage: what its NaNs would have been. It is NaN itself where they would have stayed."""
    products: frozenset[Product]


class MaskedNaNs:
    """The NaNs that masks have let through, in whatever memory they have spread to, with their masked values."""

    def __init__(self) -> None:
        self._held: WeakKeyDictionary[UntypedStorage, _Held] = WeakKeyDictionary()
        self.products: WeakSet[Product] = WeakSet()
        self.step_has_failed = False
        """True in a replay, which need not take the course that the step would take unguarded."""
        self.can_be_replayed = True

    def start(self, product: Product, result: Tensor) -> None:
        """Begin to follow a product's NaNs."""
        self.products.add(product)
        self.hold(result, self.as_masked(result).masked_fill_(product.unwanted, 0), frozenset([product]))

    def following(self, heard: Heard) -> Callable[..., Any]:
        """What to run for a call: its own function, with each kernel followed if an operand has such NaNs."""
        function = heard.function
        if not (self._held and self.products_in(heard.tensors)):
            return function
        if heard.op in _READS:
            return partial(self.read, function)
        if self.step_has_failed and heard.target is None and calling_frame().f_globals.get("__name__") == _MEANS:
            return partial(self._on_lent_values, function)  # or a mean of losses would leave this one out

        @wraps(function)
        def followed(*args: Any, **kwargs: Any) -> Any:
            with _Follower(self, heard.op):
                return function(*args, **kwargs)

        return followed

    def _on_lent_values(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a call on the masked values. It gets copies that keep their graph, so the originals stay NaN."""

        def lent(value: Any) -> Any:
            if not (is_dense_float(value) and self.products_in(value)):
                return value
            copy = value.clone()
            copy.data.copy_(self.as_masked(value))
            return copy

        with _torch.without_function_modes():
            args, kwargs = mapped(lent, (args, kwargs))
        return function(*args, **kwargs)

    def read(self, function: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run a call that hands a tensor's values to Python. It gets the masked values, where it may."""
        with _torch.without_function_modes():
            products = self.products_in(tensor) if self._held else frozenset()
            if products:
                if reader := self._who_sees_the_nan(function):
                    for product in products:
                        product.seen_by = product.seen_by or reader
                if not any(product.seen_by for product in products) and self._may_be_lent(function):
                    tensor = self.as_masked(tensor).requires_grad_(tensor.requires_grad)
        return function(tensor, *args, **kwargs)

    def _who_sees_the_nan(self, function: Callable[..., Any]) -> str | None:
        """The name of the test or the read that rules out a mend. With no replays, `Choices` judges a mere read."""
        if test := callers_nan_test():
            return test
        if self.can_be_replayed and not self._may_be_lent(function):
            return _name_of(function)
        return None

    def _may_be_lent(self, function: Callable[..., Any]) -> bool:
        """Whether this read may get the masked value in place of the NaN. The module's docstring says why."""
        if self.step_has_failed:
            return True
        if _name_of(function) in ("format", "repr"):
            return fate_of_this_read() is not Fate.DECIDES  # as in `if "nan" in str(loss)`
        if self.can_be_replayed:
            return False
        fate = fate_of_this_read()
        if fate is Fate.SHOWN:
            return True
        return fate is not Fate.DECIDES and this_read_is_of_a_loss()

    def products_in(self, values: Any) -> frozenset[Product]:
        """The products whose NaNs have reached any of these tensors."""
        found: frozenset[Product] = frozenset()
        for tensor in floats_in(values):
            if (held := self._held.get(tensor.untyped_storage())) and tensor.detach().isnan().any():
                found |= held.products
        return found

    def as_masked(self, value: Any) -> Any:
        """A copy, as it would be if the masks had given 0."""
        if not is_dense(value):
            return value
        value = value.detach()
        held = self._held.get(value.untyped_storage())
        if held is None or held.values.dtype is not value.dtype:
            return value.clone()
        return torch.where(value.isnan(), _part_of(held.values, value), value)

    def hold(self, tensor: Tensor, as_masked: Tensor, products: frozenset[Product]) -> None:
        """Keep a tensor's masked values ready. They are kept by storage, so that its views have them too."""
        storage = tensor.untyped_storage()
        if storage not in self._held:
            length = storage.nbytes() // tensor.element_size()
            self._held[storage] = _Held(as_masked.new_full((length,), torch.nan), products)
        held = self._held[storage]
        held.products |= products
        _part_of(held.values, tensor).copy_(as_masked)

    def mend(self, products: frozenset[Product]) -> None:
        """Put the values in place, unseen by autograd: in the loss, in what backward has saved, and in any buffer."""
        for storage, held in list(self._held.items()):
            if held.products <= products:
                values = held.values.new_empty(0).set_(storage)
                values.copy_(torch.where(values.isnan(), held.values, values))
                del self._held[storage]
        for product in products:
            product.is_mended = True


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "").strip("_")


class _Follower(_torch.TorchDispatchMode):
    """Runs each kernel of one call on the masked values too, and compares the results.

    It follows kernels and not calls, since a call saves tensors for backward that it never returns.
    """

    def __init__(self, nans: MaskedNaNs, op: str) -> None:
        super().__init__()
        self._nans = nans
        self._op = op

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _torch.without_dispatch_modes(), _torch.without_function_modes():
            products = self._nans.products_in((args, kwargs)) if _reads_values(op) else frozenset()
            as_masked = self._run_as_masked(op, args, kwargs) if products else None
        returned = op(*args, **kwargs)
        if products:
            with _torch.without_dispatch_modes(), _torch.without_function_modes():
                self._compare(_results(op, args, kwargs, returned), as_masked, products)
        return returned

    def _run_as_masked(self, op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
        """A kernel's results on the masked values. None if it cannot be run twice, or fails."""
        if torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten":
            return None
        try:
            args, kwargs = mapped(self._nans.as_masked, (tuple(args), kwargs))
            return _results(op, args, kwargs, op(*args, **kwargs))
        except RuntimeError:  # the user's own call may well succeed
            return None

    def _compare(self, results: list[Any], as_masked: list[Any] | None, products: frozenset[Product]) -> None:
        """Hold the masked values of a kernel's results, or note that it has told them from the NaNs."""
        if as_masked is None or not all(map(_differ_only_at_nans, results, as_masked)):
            for product in products:
                product.seen_by = product.seen_by or self._op
            return
        for result, other in zip(results, as_masked, strict=True):
            if is_dense_float(result) and result.isnan().any():
                self._nans.hold(result, other, products)


def _reads_values(op: Any) -> bool:
    name = op.overloadpacket.__name__
    only_aliases = op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"
    return not (only_aliases or only_copies_a_shape(name))


def _results(op: Any, args: Any, kwargs: dict[str, Any], returned: Any) -> list[Any]:
    """What a kernel has written: the arguments that it edits, or else what it returns."""
    return flattened(_torch.mutated_arguments(op, args, kwargs) or returned)


def _differ_only_at_nans(result: Any, as_masked: Any) -> bool:
    if not isinstance(result, Tensor):
        return bool(result == as_masked)
    if not is_dense(result) or result.shape != as_masked.shape:
        return False
    if not is_dense_float(result):
        return result.equal(as_masked)
    # A copy may be laid out otherwise, and so be summed in another order.
    is_close = torch.isclose(result, as_masked, rtol=_ULPS * torch.finfo(result.dtype).eps, atol=0)
    return bool((is_close | result.isnan()).all())


def _part_of(whole: Tensor, view: Tensor) -> Tensor:
    """The elements of a storage's held values that belong to one view of it."""
    return whole.as_strided(view.shape, view.stride(), view.storage_offset())
