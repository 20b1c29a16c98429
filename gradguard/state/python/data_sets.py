"""The state of data sets and loaders, such as each sample's latest loss. Both steps and loading write to it."""

from __future__ import annotations

from torch.utils.data import DataLoader, Dataset

from gradguard.state.python.code import attributes_stored_by
from gradguard.state.python.pieces import Place

DATA = (Dataset, DataLoader)


class DataPlace(Place):
    """The place of a data set or a loader. It is never on a module, since a skip does not take the data back."""

    __slots__ = ()


def is_in_the_data(place: Place) -> bool:
    return any(type(ancestor) is DataPlace for ancestor in place.lineage())


def position_attributes(kind: type) -> frozenset[str]:
    """The attributes that say how far a stream has been read.

    Another thread may be reading ahead, so they never go back.
    """
    return attributes_stored_by(getattr(kind, name, None) for name in ("__iter__", "__next__"))
