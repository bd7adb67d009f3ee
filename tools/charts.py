"""Draws each page's chart from the page's own table. Run: python -m tools.charts"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]

# Each chart has its page, the heading above its table, and the columns that each panel shows.
CHARTS: dict[str, tuple[Path, str, dict[str, tuple[int, ...]]]] = {
    "models": (
        ROOT / "docs/performance.md",
        "On an untuned Mac",
        {"Launches, as a share of eager": (2, 3, 4), "Bytes, as a share of eager": (6, 7, 8)},
    ),
    "fusion": (
        ROOT / "benchmarks/README.md",
        "Fused functions",
        {"Percent of the copy's bandwidth": (2,), "Speed over torch.compile": (3, 5)},
    ),
}


def table_under(page: Path, heading: str) -> list[list[str]]:
    section = page.read_text().partition(f"# {heading}\n")[2]
    lines = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return [row for row in rows if all(row) and "---" not in row]


def draw(name: str) -> None:
    page, heading, columns_by_panel = CHARTS[name]
    titles, *rows = table_under(page, heading)
    figure = Figure(figsize=(10, 1.5 + 0.45 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(columns_by_panel), sharey=True)
    for panel, (label, columns) in zip(panels, columns_by_panel.items(), strict=True):
        height = 0.8 / len(columns)
        for index, column in enumerate(columns):
            places = [place - 0.4 + (index + 0.5) * height for place in range(len(rows))]
            values = [float(row[column].rstrip("%x")) for row in rows]
            panel.barh(places, values, height, label=titles[column])
        panel.axvline(100 if "Percent" in label else 1, color="black", linewidth=1)
        panel.set_xlabel(label)
    panels[-1].legend(loc="upper right", framealpha=1)
    panels[0].set_yticks(range(len(rows)), [row[0] for row in rows])
    panels[0].invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(page.with_name(f"{name}.svg"), metadata={"Date": None})


if __name__ == "__main__":
    for chart in CHARTS:
        draw(chart)
