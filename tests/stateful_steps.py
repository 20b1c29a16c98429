"""Steps whose gradient depends on some state, with the guard and by hand."""

import torch
from harness import NAN, Guarded, Weights, reversed_by

X = torch.tensor([0.0, 4.0])
HEALTHY, REPAIRABLE, HOPELESS = X + 1, X, X + NAN


def overwrite_a_cell(table, value):
    before = table.loc[0, "last"]
    table.loc[0, "last"] = value
    return before


def gradients_of(kinds, use_state):
    """The state scales the gradient and not the loss, and the fault spoils every element, so no comparison helps."""
    model = Weights([1.0, 1.0])
    guarded, found = Guarded(model), []
    for index, x in enumerate(kinds):

        def loss(index=index, x=x):
            factor = use_state(model, index + 2.0 + 0 * float(x[0]))
            return (x * reversed_by(factor, model.w).sum()).sqrt()[1]

        found.append(guarded.step(loss).gradient)
    return found, guarded


def by_hand(kinds, use_state):
    model, found = Weights([1.0, 1.0]), []
    for index, x in enumerate(kinds):
        slope = None if x is HOPELESS else use_state(model, index + 2.0) * (x[1] / 8).sqrt()
        found.append(slope if slope is None else slope.expand(2))
    return found
