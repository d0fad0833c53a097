"""The manual's examples run, and its links resolve."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import matplotlib
import matplotlib.pyplot as plt
import pyro
import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def isolated_session(tmp_path, monkeypatch):
    """An empty working directory. The global state of torch and Pyro is restored afterward."""
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    dtype = torch.get_default_dtype()
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(0)
        yield
    torch.set_default_dtype(dtype)
    plt.close("all")


@each_page
def test_examples_run(page, isolated_session):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    blocks = [block for block in FENCE.finditer(text) if block[1] == "python"]
    assert len(blocks) == text.count("```python"), "a block is indented or not closed"
    for block in blocks:
        # Leading blank lines make tracebacks show the page's line numbers.
        source = "\n" * text.count("\n", 0, block.start(2)) + block[2]
        exec(compile(source, str(page), "exec"), namespace)


def read_prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def list_anchors(page):
    headings = re.findall(r"^#+ +(.*)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_images_exist(page):
    broken = []
    for target in re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"`[^`]*`", "", read_prose(page))):
        link = urlsplit(target)
        if link.scheme:
            continue
        path = page.parent / unquote(link.path) if link.path else page
        has_anchor = link.fragment and path.suffix == ".md"
        if not path.exists() or (has_anchor and link.fragment not in list_anchors(path)):
            broken.append(target)
    assert not broken
