"""Draws the chart of `mps-ops bench`."""

from pathlib import Path

from matplotlib.figure import Figure

from mps_ops.tuning.comparison import MLX, OURS, Row


def draw(rows: list[Row], title: str, file: Path) -> None:
    """Draws a panel for each dtype, with each library's fastest correct result on each shape."""
    shapes = list(dict.fromkeys(row.shape for row in rows))
    dtypes = list(dict.fromkeys(row.dtype for row in rows))
    libraries = list(dict.fromkeys(row.library for row in rows if row.library in (MLX, OURS)))
    best: dict[tuple[str, str, str], float] = {}
    for row in sorted(rows, key=lambda row: row.ratio):
        if not row.fault:
            best[row.dtype, row.library, row.shape] = row.ratio

    figure = Figure(figsize=(3 + 3.5 * len(dtypes), 2 + 0.4 * len(shapes)), layout="constrained")
    panels = figure.subplots(1, len(dtypes), sharey=True, squeeze=False)[0]
    height = 0.8 / max(len(libraries), 1)
    for dtype, panel in zip(dtypes, panels, strict=True):
        for index, library in enumerate(libraries):
            places = [place - 0.4 + (index + 0.5) * height for place in range(len(shapes))]
            ratios = [best.get((dtype, library, shape), 0) for shape in shapes]
            panel.bar_label(panel.barh(places, ratios, height, label=library), fmt="%.2fx")
        panel.axvline(1, color="black", linewidth=1)
        panel.margins(x=0.15)
        panel.set(title=dtype, xlabel="speed, where stock PyTorch is 1")
    panels[0].set_yticks(range(len(shapes)), shapes)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(title)
    figure.savefig(file)
