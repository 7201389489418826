"""The examples in the docs run, their commands exist, and their links lead somewhere."""

import re
import shlex

import gpu_backend
import host_gpu
import pytest
import support

from aiter_lite import cli

PAGES = {str(path.relative_to(support.REPO)): path.read_text() for path in support.REPO.glob("docs/**/*.md")}
PAGES["README.md"] = (support.REPO / "README.md").read_text()
every_page = pytest.mark.parametrize("page", sorted(PAGES))

# What holds after a page's examples, beyond their own assertions.
OUTCOMES = {
    "README.md": "(y == 1).all()",
    "docs/attention.md": "prefill.shape == (20, 8, 128) and decode.any()",
    "docs/caching.md": "result.built + result.cached and not result.missing",
    "docs/exl3.md": "y.shape == (3, 300)",
    "docs/frameworks.md": "y.shape == (8, 4096)",
    "docs/linear.md": "y.shape == (4, 512) and y.any()",
    "docs/migrating-from-aiter.md": "packed.view(torch.uint8).any()",
    "docs/rmsnorm.md": "(y == 1).all()",
    "docs/simulator.md": "np.allclose(y, 1)",
    "docs/writing-a-kernel.md": "(qkv[:, 40:] == 1).all()",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def program(page):
    return "\n".join(blocks(page, "python"))


def test_no_example_is_left_out():
    assert {page for page in PAGES if program(page)} == {*OUTCOMES, "docs/arrays.md"}


@pytest.mark.parametrize("page", OUTCOMES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    if "import torch" in program(page):
        support.need_module("torch")
    if "gfx950" in program(page):
        support.need_compiler("gfx950")
    (tmp_path / "docs").symlink_to(support.REPO / "docs")
    monkeypatch.chdir(tmp_path)
    exec(f"{program(page)}\nassert {OUTCOMES[page]}", {})


def test_the_examples_of_device_arrays_run_on_the_stand_in(tmp_path):
    support.need_module("hip", "'aiter-lite[hip]'")
    support.need_compiler("gfx942")
    support.python(
        f"{program('docs/arrays.md')}\nassert (al.to_numpy(x) == 2).all()", **host_gpu.build("hip", tmp_path)
    )


@gpu_backend.on_a_gpu
def test_the_examples_of_device_arrays_run(device):
    exec(f"{program('docs/arrays.md').replace('hip:0', device)}\nassert np.allclose(al.to_numpy(y), 1)", {})


@pytest.mark.parametrize(("language", "name"), [("c", "rope.h"), ("cpp", "rope.cu"), ("json", "modules.json")])
def test_the_tutorial_quotes_its_example(language, name):
    source, quoted = (
        (support.REPO / "docs/examples/rope" / name).read_text(),
        blocks("docs/writing-a-kernel.md", language),
    )
    assert quoted and all(text in source for text in quoted[: 1 if language == "json" else None])


@every_page
def test_commands_exist_and_have_their_options(page):
    lines = [
        *re.findall(r"^(?:    )?(aiter-lite .*)", PAGES[page], re.MULTILINE),
        *re.findall(r"`(aiter-lite .*?)`", PAGES[page]),
    ]
    for line in lines:
        _, name, *words = shlex.split(line, comments=True)
        options = {option for parameter in cli.main.get_command(None, name).params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, line
    assert [path for path in re.findall(r"scripts/[\w.-]*\w", PAGES[page]) if not (support.REPO / path).exists()] == []


@every_page
def test_links(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (support.REPO / page).parent / path if path else support.REPO / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                path,
                anchor,
            )
