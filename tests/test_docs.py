"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from lengthwise.models.inputs import CACHE_NAME
from lengthwise.recipe import loading

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        )
    ]


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_meet_their_own_assertions(code, tmp_path, monkeypatch):
    assert "assert " in code
    monkeypatch.chdir(tmp_path)
    exec(code.replace("cache=", f"{CACHE_NAME}="), {"__name__": "example"})


@pytest.mark.parametrize("text", examples("yaml"))
def test_recipes_load(text, tmp_path):
    (path := tmp_path / "mine.yaml").write_text(text, "utf-8")
    for arm in [None, *loading.study(path, loading.Overrides()).arms]:
        assert loading.load(path, arm=arm).label == (arm or "mine")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / (file or page.name)).read_text("utf-8"), re.M
        )
        assert not heading or heading in [
            h.lower().replace(" ", "-").replace("`", "") for h in headings
        ]
