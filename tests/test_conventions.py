"""The naming and layering rules that neither ruff nor the import contracts can express."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
VAGUE_IDENTIFIERS = {"one", "ours", "theirs", "wanted", "folder", "place", "patience"}
MAX_ONE_WORD_FRACTION = 0.15


def iterate_nodes(*directories):
    for path in (path for name in directories for path in (ROOT / name).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(ROOT), node


def test_no_identifier_is_a_vague_word():
    uses = {
        f"{path}: {name}"
        for path, node in iterate_nodes("nir_nav", "tests", "benchmarks")
        for field in ("id", "attr", "arg", "name")
        if isinstance(name := getattr(node, field, None), str)
        and name.strip("_").lower() in VAGUE_IDENTIFIERS
    }
    assert uses == set()


def test_few_functions_have_a_one_word_name():
    names = [
        node.name.strip("_")
        for _, node in iterate_nodes("nir_nav")
        if isinstance(node, ast.FunctionDef)
        and not node.name.endswith("__")
        and not any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
    ]
    assert sum("_" not in name for name in names) / len(names) <= MAX_ONE_WORD_FRACTION


def test_the_target_neutral_packages_mention_no_target():
    paths = [
        p for name in ("ir", "passes", "frontends") for p in ROOT.glob(f"nir_nav/{name}/**/*.py")
    ]
    assert len(paths) > 20
    assert [path for path in paths if re.search("loihi|lava", path.read_text(), re.I)] == []
