import lightning as L
import torch
from harness import INF, NAN, Guarded, Weights, assert_skips, fit
from torch import nn

from gradguard import GradGuard


def line_with(text):
    with open(__file__) as source:
        lines = source.read().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def inverse(z):
    scale = 1 / z
    return torch.where(z != 0, scale, 1.0)


class Head(nn.Module):
    def forward(self, z):
        return inverse(z)


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2))
        self.blocks = nn.Sequential(nn.Identity(), Head())

    def training_step(self, batch, batch_idx):
        return self.blocks(batch["z"] * self.gain + batch["bias"]).softmax(1)[:, 0].sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def incident_for(**batch):
    guard = GradGuard()
    fit(Task(), [{"unused": torch.full((4,), NAN), "bias": torch.zeros(4, 2), "z": torch.ones(4, 2)} | batch], guard)
    return guard.incidents[0]


def test_a_culprit_in_full():
    (culprit,) = incident_for(z=torch.tensor([[1.0, 2], [0, 0], [3, 4], [5, 0]])).culprits
    assert (culprit.phase, culprit.op, culprit.expression, culprit.module) == ("forward", "div", "1 / z", "blocks.1")
    assert (culprit.file, culprit.line) == (__file__, line_with("scale = 1"))
    assert [frame.function for frame in culprit.stack] == ["inverse", "forward", "training_step"]
    assert culprit.stack[1].source == "return inverse(z)"
    assert (culprit.count, culprit.shape, culprit.samples, culprit.operands) == (3, (4, 2), (1, 3), ("1", "0"))
    assert (culprit.rule, culprit.discarded_by.op, culprit.discarded_by.line) == (
        "discarded",
        "where",
        culprit.line + 1,
    )


def test_only_inputs_that_are_to_blame_are_named_and_nan_comes_first():
    z, bias = torch.ones(4, 2), torch.zeros(4, 2)
    z[2, 1], bias[0, 0] = NAN, -INF
    culprits = incident_for(z=z, bias=bias).culprits
    assert [(each.phase, each.input, each.samples) for each in culprits] == [("input", "['z']", (2,))]


def test_a_finite_value_with_a_singular_slope_is_a_backward_culprit():
    model = Weights([0.5, 1.0])
    (culprit,) = assert_skips(model, lambda: torch.asin(model.w).sum()).culprits
    assert (culprit.phase, culprit.expression, culprit.operands) == ("backward", "torch.asin(model.w)", ("1",))


def test_a_harmless_nan_that_comes_first_is_not_blamed():
    model, hidden = Weights([0.0, 1.0]), torch.tensor([True, True])

    def loss():
        absorbed = model.w.masked_fill(hidden, -INF).softmax(0).nan_to_num()
        return absorbed.sum() + model.w.sqrt()[1] + absorbed.sum()

    assert [each.op for each in Guarded(model).step(loss).incident.culprits] == ["sqrt"]


def test_a_skip_blames_the_fault_that_could_not_be_repaired():
    model = Weights([0.0, 1.0])
    incident = assert_skips(model, lambda: model.w.log()[1] + model.w.sqrt().sum())
    assert [each.op for each in incident.culprits] == ["sqrt"]


def test_the_overflow_is_blamed_before_the_nan_it_turns_into():
    model = Weights([100.0, 1.0])
    incident = assert_skips(model, lambda: (model.w.exp() / model.w.exp().sum()).sum())
    assert [each.op for each in incident.culprits] == ["exp", "div"]


def test_a_mask_of_minus_infinity_is_not_blamed_for_an_empty_row():
    model = Weights([1.0, 2.0])
    incident = assert_skips(model, lambda: (model.w + torch.zeros(2).log()).softmax(0)[0])
    assert [each.op for each in incident.culprits] == ["softmax"]


def test_a_gradient_that_overflows_only_in_backward():
    model = Weights([1e-30])
    (culprit,) = assert_skips(model, lambda: ((model.w * 1e30) * 1e30).sum()).culprits
    assert (culprit.phase, culprit.expression) == ("backward", "model.w * 1e30")


def test_code_with_no_source_file():
    model, cell = Weights([0.0, 4.0]), {}
    exec(compile("def loss(w):\n    return w.sqrt()[1]", "<cell 3>", "exec"), cell)
    (culprit,) = Guarded(model).step(lambda: cell["loss"](model.w)).incident.culprits
    assert (culprit.file, culprit.line, culprit.expression, culprit.rule) == ("<cell 3>", 2, None, "discarded")


def test_the_map_the_path_and_the_source_of_an_incident():
    model, gain = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False)), torch.ones(2, 16, 16)
    gain[1, :2, 3] = 0
    incident = (
        Guarded(model).step(lambda: (model(torch.ones(2, 1, 16, 16))[:, 0].exp() * gain).log()[gain > 0].sum()).incident
    )
    culprit = incident.culprits[0]
    assert (culprit.element_map.sample, culprit.element_map.rows[1:3]) == (1, ("0009" + "0" * 12, "0" * 16))
    assert [(hop.phase, hop.label) for hop in incident.path] == [
        ("forward", "log"),
        *(("backward", op) for op in ("log", "mul", "exp", "getitem", "conv2d")),
        ("parameter", "0.weight"),
    ]
    line = culprit.excerpt.lines[culprit.line - culprit.excerpt.first_line]
    assert line[culprit.column : culprit.end_column] == culprit.expression
