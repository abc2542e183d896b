"""Draws docs/performance.svg from the tables of docs/performance.md."""

import math
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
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


def main() -> None:
    rows = list(ratios((DOCS / "performance.md").read_text()))
    bottom = TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 10}"',
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="18" font-weight="bold">Each ratio over its target (log scale)</text>',
    ]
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
    (DOCS / "performance.svg").write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
