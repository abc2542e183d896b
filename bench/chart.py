"""Draws the charts in docs/.

chart.py performance, from the tables of docs/performance.md
chart.py eviction, from the output of `statecache simulate --json --sizes` on standard input
"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW, TOP, WIDTH, AXIS, OCTAVE = 20, 44, 720, 290, 140


def ratios(page: str) -> Iterator[tuple[str, float, float]]:
    """Each row's name, ratio and target."""
    header: list[str] = []
    for line in page.splitlines():
        cells = [cell.strip(" `*") for cell in line.strip("|").split("|")]
        if cells[0] == "Name" or not line.startswith("|"):
            header = cells
        elif "Target" in header and cells[0] != "---":
            yield cells[0], float(cells[header.index("Ratio")]), float(cells[header.index("Target")])


def save(name: str, title: str, height: int, parts: list[str]) -> None:
    start = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"',
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="18" font-weight="bold">{title}</text>',
    ]
    (DOCS / name).write_text("\n".join([*start, *parts, "</svg>\n"]))


def eviction() -> None:
    report = json.load(sys.stdin)
    rows, ceiling = report["token_hit_rates"], float(report["unlimited"])
    sizes = sorted({row["bytes"] for row in rows})

    def x(size: int) -> int:
        return round(60 + 500 * math.log(size / sizes[0]) / math.log(sizes[-1] / sizes[0]))

    def y(rate: float) -> int:
        return round(320 - 270 * rate / ceiling)

    parts = [f'<text x="{x(size)}" y="338" text-anchor="middle">{size >> 30:,} GiB</text>' for size in sizes]
    for tenth in range(int(ceiling * 10) + 1):
        parts.append(f'<path d="M60 {y(tenth / 10)}h500" stroke="#ddd"/>')
        parts.append(f'<text x="20" y="{y(tenth / 10) + 4}">{tenth * 10}%</text>')
    parts.append(f'<path d="M60 {y(ceiling)}h500" stroke="#333" stroke-dasharray="2 3"/>')
    parts.append(f'<text x="60" y="{y(ceiling) - 6}">unlimited: {ceiling:.1%}</text>')
    lines = [("belady", "exact", "#999"), ("default", "q4_0", "#2e9e5b"), ("default", "q8_0", "#7a52b3")]
    lines += [("default", "exact", "#2a7ab0"), ("lru", "exact", "#d9822b")]
    for index, (policy, kind, colour) in enumerate(lines):
        points = " ".join(f"{x(row['bytes'])},{y(row[policy])}" for row in rows if row["type"] == kind)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="580" y="{60 + ROW * index}" fill="{colour}">{policy}, {kind}</text>')
    save("eviction.svg", "Prompt tokens that hit, by disk size", 350, parts)


def performance() -> None:
    rows = list(ratios((DOCS / "performance.md").read_text()))
    bottom = TOP + ROW * len(rows)
    parts = []
    for octave, label in enumerate(("half", "target", "twice", "4 times"), -1):
        x = AXIS + octave * OCTAVE
        parts.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="{"#ddd" if octave else "#333"}"/>')
        parts.append(f'<text x="{x}" y="{TOP - 8}" text-anchor="middle">{label}</text>')
    for index, (name, ratio, target) in enumerate(rows):
        y, length = TOP + index * ROW, round(math.log2(ratio / target) * OCTAVE)
        colour = "#2a7ab0" if ratio >= target else "#d9822b"
        parts.append(f'<text x="10" y="{y + 13}">{name}</text>')
        parts.append(f'<path d="M{AXIS} {y + 9}h{length}" stroke="{colour}" stroke-width="14"/>')
        parts.append(f'<text x="{AXIS + max(length, 0) + 5}" y="{y + 13}">{ratio:g}</text>')
    save("performance.svg", "Each ratio over its target (log scale)", bottom + 10, parts)


if __name__ == "__main__":
    {"performance": performance, "eviction": eviction}[sys.argv[1]]()
