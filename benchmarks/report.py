"""Writes the tables of docs/reference/benchmarks.md, and the chart, from the data of a run."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs" / "reference"
DATA, PAGE, CHART = (DOCS / f"benchmarks.{kind}" for kind in ("json", "md", "svg"))
_TABLES = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)", re.DOTALL)
_WITH_A_MEAN = "Main rows", "Shapes", "The shapes"  # how those sections' titles start

Figures = dict[str, Any]


def fastest_peer(row: Figures) -> str:
    return max(row["peers"], key=row["peers"].get)


def ratio(row: Figures) -> float:
    return row["ours"] / row["peers"][fastest_peer(row)]


def _mean(rows: dict[str, Figures]) -> float:
    return statistics.geometric_mean(map(ratio, rows.values()))


def _cells(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _speed(teraflops: float) -> str:
    return f"{teraflops:.{0 if teraflops >= 100 else 1}f}"


def line(name: str, row: Figures) -> str:
    peers = sorted(row["peers"].items(), key=lambda peer: -peer[1])
    listed = "; ".join(f"{peer} {_speed(speed)}" for peer, speed in peers)
    return _cells(name, _speed(row["ours"]), f"{ratio(row):.2f}", listed, row["note"])


def _table(header: list[str], lines: list[str]) -> str:
    return "\n".join([_cells(*header), _cells(*["---"] * len(header)), *lines])


def _ablation(rows: dict[str, Figures]) -> str:
    lines = [
        _cells(name, *(f"{x:.0f}" for x in (row["ours"], *row["peers"].values())))
        for name, row in rows.items()
    ]
    return _table(["Program", "Default", *next(iter(rows.values()))["peers"]], lines)


def tables(data: dict[str, Any]) -> str:
    parts = [f"Measured on an {data['machine']}."]
    for title, rows in data["sections"].items():
        header = ["Op", "TFLOP/s", "Ratio", "Peers", "Notes"]
        lines = [line(*each) for each in rows.items()]
        parts += f"### {title}", _ablation(rows) if title == "Ablation" else _table(header, lines)
        if title.startswith(_WITH_A_MEAN):
            parts.append(f"The geometric mean of the ratios is {_mean(rows):.3f}.")
    return "\n" + "\n\n".join(parts) + "\n\n"


def draw(rows: dict[str, Figures], card: str) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 0.9 + 0.24 * len(rows)), layout="constrained")
    ratios = [ratio(row) for row in rows.values()]
    colours = ["#2b6cb0" if x >= 1 else "#c05621" for x in ratios]
    bars = axes.barh(list(rows), ratios, color=colours, height=0.7)
    labels = [f"{ratio(row):.2f}  {fastest_peer(row)}" for row in rows.values()]
    axes.bar_label(bars, labels, padding=4, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.6), ylim=(len(rows) - 0.5, -0.5), xticks=[0, 0.5, 1])
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Speed relative to each row's fastest peer, in bf16 on an {card}")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def main() -> None:
    data = json.loads(DATA.read_text())
    PAGE.write_text(_TABLES.sub(lambda _: tables(data), PAGE.read_text("utf-8")), "utf-8")
    draw(next(iter(data["sections"].values())), data["machine"].split(",")[0])


if __name__ == "__main__":
    main()
