"""Every Python example in the manual runs, and every link leads somewhere."""

import re
import sys
from pathlib import Path

import pytest
from support import run_python

CHECKOUT = Path(__file__).parents[2]
PAGES = [
    CHECKOUT / "README.md",
    CHECKOUT / "benchmarks/README.md",
    *sorted(CHECKOUT.glob("docs/*.md")),
]
EXAMPLES = {
    page.name: "\n".join(found)
    for page in PAGES
    if (found := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
OVERRUNS_ON_PURPOSE = "simulator.md"


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page != "README.md")) for page in EXAMPLES],
)
def test_the_examples_run(page, tmp_path):
    if page == OVERRUNS_ON_PURPOSE and sys.platform == "darwin":
        pytest.skip("a real GPU would not notice")
    # They share the simulator's builds, but must leave no tuning results behind.
    elsewhere = (
        f"mps_ops.registry.measurements.path = lambda: Path({str(tmp_path)!r}, 'tuning.json')"
    )
    finished = run_python(
        f"from pathlib import Path\n{elsewhere}\n{EXAMPLES[page]}", simulated=False
    )
    assert ("out-of-bounds read" in finished.stdout) == (page == OVERRUNS_ON_PURPOSE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_the_links(page):
    for file, anchor in re.findall(r"]\(([\w/.-]+)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.MULTILINE)
        assert anchor in {"", *(each.lower().replace(" ", "-") for each in headings)}
