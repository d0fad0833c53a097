"""Redraw the README's and the tutorials' figures, by running their own code in docs/figures.

    python experiments/tutorial_figures.py

The tank's figure shows real data, and comes from cascaded_tanks.py.
"""

import re
from contextlib import chdir
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"

if __name__ == "__main__":
    for page in [DOCS.parent / "README.md", *sorted((DOCS / "tutorials").glob("*.md"))]:
        blocks = re.findall(r"(?ms)^```python\n(.*?)^```$", page.read_text(encoding="utf-8"))
        with chdir(DOCS / "figures"):
            exec("\n".join(blocks), {})
