"""Functions that a patch adds to the user's file, where one expression would repeat an operand or assume its type.

They are text, since they are written out. Each keeps the op's values, shape and dtype, for tensors and numbers alike.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Helper:
    """The source of one such function, and the name that it gets if that is free."""

    name: str
    definition: str
    """With `{name}` and `{torch}` to fill in."""
    saves_operands: bool = False
    """Whether its backward pass needs them, so that an operand that is then overwritten must be passed as a copy."""


WHERE_FINITE = Helper(
    "_where_finite",
    '''def {name}(op, *operands, **options):
    """An elementwise op that passes no gradient through its non-finite results."""
    with {torch}.no_grad():
        result = op(*operands, **options)
    finite = result.isfinite()
    safe = [
        {torch}.where(finite, x, x.new_ones(())) if {torch}.is_tensor(x) and (x.dim() or x.requires_grad) else x
        for x in operands
    ]
    return {torch}.where(finite, op(*safe, **options).to(result.dtype), result)
''',
)

AWAY_FROM_ORIGIN = Helper(
    "_away_from_origin",
    '''def {name}(op, a, b):
    """An elementwise op that passes no gradient where both operands are zero."""
    result = op(a.detach(), b.detach())
    away = (a != 0) | (b != 0)
    return {torch}.where(away, op({torch}.where(away, a, 1), {torch}.where(away, b, 1)).to(result.dtype), result)
''',
)

POWER_FLAT_AT_ZERO = Helper(
    "_power",
    '''def {name}(base, exponent):
    """`base ** exponent`, with no gradient where the base is zero and the slope infinite."""
    with {torch}.no_grad():
        result = base**exponent
    if not {torch}.is_tensor(result):
        return result
    base = base if {torch}.is_tensor(base) else result.new_tensor(base)
    regular = result.isfinite() & ((base != 0) | (exponent >= 1))
    return {torch}.where(regular, ({torch}.where(regular, base, 1) ** exponent).to(result.dtype), result)
''',
)

MASKED_PRODUCT = Helper(
    "_masked_product",
    '''def {name}(a, b):
    """A product with a 0/1 mask, which is 0 where the mask is, even if the other factor is NaN or infinite."""
    product = a * b
    if not {torch}.is_tensor(product):
        return product
    return product.masked_fill(product.isnan() & ((a == 0) | (b == 0)), 0)
''',
    saves_operands=True,
)

AROUND_NAN_ROWS = Helper(
    "_around_nan_rows",
    '''def {name}(op, rows, *others):
    """An op on each row. Rows that hold NaN still give NaN, but stay out of the weights' gradients."""
    if not rows.is_floating_point():
        return op(rows, *others)
    bad = rows.isnan().any(-1, keepdim=True)
    result = op(rows.masked_fill(bad, 0), *others)
    return result.masked_fill(bad if result.dim() >= rows.dim() else bad[..., 0], {torch}.nan)
''',
)

AROUND_BAD_POINTS = Helper(
    "_around_bad_points",
    '''def {name}(grid_sample, image, grid, **options):
    """`grid_sample` with no gradient through the points whose coordinates are not finite."""
    finite = grid.isfinite().all(-1)
    sampled = grid_sample(image, {torch}.where(finite[..., None], grid, 0), **options)
    return {torch}.where(finite[:, None], sampled, grid_sample(image.detach(), grid.detach(), **options))
''',
)

VECTOR_NORM = Helper(
    "_vector_norm",
    '''def {name}(x, dim=None, **options):
    """The root of a sum of squares. For real floats, its gradient at zero is zero."""
    if {torch}.is_tensor(x) and x.is_floating_point():
        return {torch}.linalg.vector_norm(x, dim=dim, **options)
    return (x**2).sum(dim, **options) ** 0.5
''',
)

LOG_SIGMOID = Helper(
    "_log_sigmoid",
    '''def {name}(x):
    """`log(sigmoid(x))`. For real floats, it does not underflow."""
    return {torch}.nn.functional.logsigmoid(x) if x.is_floating_point() else x.sigmoid().log()
''',
)

SOFTPLUS = Helper(
    "_softplus",
    '''def {name}(x):
    """`log(1 + exp(x))`. For real floats, it does not overflow."""
    return {torch}.nn.functional.softplus(x, threshold=40) if x.is_floating_point() else x.exp().log1p()
''',
)
