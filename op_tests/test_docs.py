"""The examples that need only numpy run, and links lead somewhere."""

import re

import pytest
import support

PAGES = [support.REPO / "README.md", *sorted((support.REPO / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/rmsnorm.md"])
def test_the_example_runs(page):
    (example,) = re.findall(r"```python\n(.*?)```", (support.REPO / page).read_text(), re.DOTALL)
    exec(example, names := {})
    assert (names["y"] == 1).all()


def test_the_example_of_linear_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (support.REPO / "docs/linear.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert names["y"].shape == (4, 512)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_example_of_exl3(tmp_path, monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", (support.REPO / "docs/exl3.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(example, names := {})
    assert names["y"].shape == (3, 300)


def test_the_example_of_attention():
    (example,) = re.findall(r"```python\n(.*?)```", (support.REPO / "docs/attention.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert names["prefill"].shape == (20, 8, 128) and names["decode"].any()
