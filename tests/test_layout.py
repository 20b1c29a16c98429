"""What docs/architecture.md says of the source is true."""

import ast
from pathlib import Path

from importlinter.cli import lint_imports

ROOT = Path(__file__).parents[1]
SOURCES = {
    file.relative_to(ROOT / "gradguard").as_posix(): list(ast.walk(ast.parse(file.read_text())))
    for file in (ROOT / "gradguard").rglob("*.py")
}
COLLECTIVES = {"all_reduce", "all_gather", "all_gather_object", "broadcast", "broadcast_object_list", "barrier"}


def files_with(is_wanted):
    return {name for name, nodes in SOURCES.items() if any(map(is_wanted, nodes))}


def test_imports_point_one_way():
    assert lint_imports(str(ROOT / "pyproject.toml"), no_cache=True) == 0


def test_every_collective_is_made_in_one_file():
    assert files_with(lambda node: isinstance(node, ast.Attribute) and node.attr in COLLECTIVES) == {"ranks.py"}


def test_torchs_private_modules_are_named_in_one_folder():
    def is_private(node):
        if isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{each.name}" for each in node.names]
        else:
            paths = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        parts = (path.split(".") for path in paths if path.startswith("torch."))
        return any(each.startswith("_") and not each.endswith("__") for path in parts for each in path)

    assert {name.partition("/")[0] for name in files_with(is_private)} == {"_torch"}
