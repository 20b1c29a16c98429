"""Plain loops as people write them. As a script, it trains in each style and saves what came of it."""

import gc
import inspect
import sys
import warnings
import weakref

import torch
from torch import nn

KINDS = "..r.rx.r.r"
"""`r` can be repaired and `x` cannot."""
STYLES = {}


def style(train):
    STYLES[train.__name__] = train
    return train


def root(y, gain):
    return (y.float().sigmoid() * gain).sqrt()[gain > 0].mean()


def root_by_hand(y, gain):
    return (y.float().sigmoid() * gain)[gain > 0].sqrt().mean()


def at_a_new_site(function, name):
    """One style's swap must not mend the next one's fault."""
    space = {}
    exec(compile(inspect.getsource(function), f"<{name}>", "exec"), space)
    return space[function.__name__]


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))


def batches(kinds, leave_out=(), seed=0):
    made, generator = [], torch.Generator().manual_seed(seed)
    for kind in kinds:
        x, gain = torch.randn(6, 3, generator=generator), torch.ones(6, 1)
        gain[2] = kind != "r"
        x[0, 0] = torch.nan if kind == "x" else 1
        made.append((x, gain))
    return [batch for index, batch in enumerate(made) if index not in leave_out]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


def train_simply(model, optimizer, data, loss, backward=torch.Tensor.backward):
    for x, gain in data:
        optimizer.zero_grad()
        backward(loss(model(x), gain))
        optimizer.step()


@style
def simple(model, data, loss):
    train_simply(model, sgd(model.parameters()), data, loss)


@style
def clipped_accumulated_and_cleared_by_hand(model, data, loss):
    optimizer = sgd(model.parameters())
    for x, gain in data:
        loss(model(x), gain).backward()
        loss(model(x.nan_to_num().cos()), torch.ones_like(gain)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.zero_()


@style
def fused_under_a_scaler(model, data, loss):
    optimizer, scaler = torch.optim.Adam(model.parameters(), eps=1e-3, fused=True), torch.amp.GradScaler("cpu")
    for x, gain in data:
        scaler.scale(loss(model(x), gain)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@style
def validated_between_steps(model, data, loss):
    optimizer = sgd(model.parameters())
    for batch in data:
        train_simply(model.train(), optimizer, [batch], loss)
        loss(model.eval()(batch[0]), batch[1])
        with torch.inference_mode():
            loss(model(batch[0]), batch[1])


@style
def two_optimizers_on_one_loss(model, data, loss):
    optimizers = sgd(model[:2].parameters()), torch.optim.Adam(model[2:].parameters())
    for x, gain in data:
        model.zero_grad()
        loss(model(x), gain).backward()
        for optimizer in optimizers:
            optimizer.step()


@style
def a_graph_that_outlasts_another_optimizers_step(model, data, loss):
    critic = nn.Linear(1, 1)
    optimizer, critics = sgd(model.parameters()), torch.optim.SGD(critic.parameters(), lr=0)
    for x, gain in data:
        made = loss(model[3](model[0](x)), gain)[None]
        critics.zero_grad()
        critic(torch.ones(1)).backward()
        critics.step()
        optimizer.zero_grad()
        critic(made).backward()
        optimizer.step()


@style
def bare_tensors(model, data, loss):
    weight = torch.ones(3, 1, requires_grad=True)
    train_simply(lambda x: x @ weight, sgd([weight]), data, loss)
    model[3].weight.data[0, :3] = weight.detach()[:, 0]


@style
def sharpness_aware(model, data, loss):
    optimizer = sgd(model.parameters())
    for x, gain in data:
        loss(model(x), gain).backward()
        norm = torch.stack([each.grad.norm() for each in model.parameters()]).norm()
        moves = [(each, 0.05 * each.grad / norm) for each in model.parameters()]
        for parameter, move in moves:
            parameter.data.add_(move)
        optimizer.zero_grad()
        loss(model(x), gain).backward()
        for parameter, move in moves:
            parameter.data.sub_(move)
        optimizer.step()
        optimizer.zero_grad()


@style
def accelerate(model, data, loss):
    from accelerate import Accelerator

    accelerator, optimizer = Accelerator(cpu=True, gradient_accumulation_steps=2), sgd(model.parameters())
    model, optimizer = accelerator.prepare(model, optimizer)
    for x, gain in (each for batch in data for each in (batch, batch)):
        with accelerator.accumulate(model):
            accelerator.backward(loss(model(x), gain))
            optimizer.step()
            optimizer.zero_grad()


@style
def fabric(model, data, loss):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu")
    train_simply(*fabric.setup(model, sgd(model.parameters())), data, loss, fabric.backward)


@style
def lbfgs(model, data, loss):
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)
    for x, gain in data:

        def closure(x=x, gain=gain):
            optimizer.zero_grad()
            (value := loss(model(x), gain)).backward()
            return value

        optimizer.step(closure)


@style
def compiled(model, data, loss):
    train_simply(torch.compile(model, backend="eager"), sgd(model.parameters()), data, loss)


def handed_in_turn(gradients):
    """The second optimizer gets its gradient only once the first has stepped."""
    weights = [nn.Parameter(torch.zeros(())) for _ in range(2)]
    optimizers = [torch.optim.SGD([each], lr=1) for each in weights]
    for pair in gradients:
        found = torch.autograd.grad(torch.stack(weights) @ torch.tensor(pair), weights)
        for weight, gradient, optimizer in zip(weights, found, optimizers, strict=True):
            weight.grad = gradient
            optimizer.step()
            optimizer.zero_grad()
    return [each.item() for each in weights]


def trained(name, kinds, loss, leave_out=()):
    model = network()
    STYLES[name](model, batches(kinds, leave_out), loss)
    return model.state_dict()


if __name__ == "__main__":
    warnings.simplefilter("always")
    model = network()
    simple(model, batches(".."), root)
    model = weakref.ref(model)
    gc.collect(), gc.collect(), gc.collect()
    assert model() is None, "a model that the script is done with must not be kept alive"
    assert not {"lightning", "transformers", "accelerate"} & sys.modules.keys()
    healthy = {name: trained(name, "....", root) for name in STYLES}
    faulty = {name: trained(name, KINDS, at_a_new_site(root, name)) for name in STYLES}
    assert handed_in_turn([(1.0, 1.0), (1.0, 1.0), (1.0, torch.nan), (1.0, 1.0)]) == [-4, -3]
    torch.save((healthy, faulty), sys.argv[1])
