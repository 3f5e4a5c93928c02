"""The manual's examples, run in order as a reader would."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["own-model.md", "own-logs.md"])
def test_the_examples_run(page, nirnav):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)
    assert len(blocks) > 2
    namespace = {}
    for language, text in blocks:
        if language == "sh":
            for line in text.splitlines():
                status, _, errors = nirnav(*shlex.split(line)[1:])
                assert status == 0, f"{line}: {errors}"
        elif language == "toml":
            Path("mapping.toml").write_text(text)
            assert namespace["nir_nav"].Reading.read("mapping.toml").units
        elif file_name := re.match(r"# (\w+\.py)", text):
            Path(file_name[1]).write_text(text)
        else:
            exec(text, namespace)


def test_every_link_has_a_target():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("models/*/card.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
                    for heading in headings
                ]
