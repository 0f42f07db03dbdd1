"""Draws rankfold's gain over TensorRT-LLM's best, and prints it as SVG.

Usage: chart.py METHOD CARD ALLREDUCE.csv... > speed.svg
The files are rankfold's and the peers', in any order. METHOD and CARD go into the title.
"""

import math
import sys
from html import escape
from statistics import geometric_mean

from compare import PEER_ALGOS, Case, fastest, read

PANELS = {
    "allreduce": "All-reduce",
    "allreduce_residual_rmsnorm": "With residual and RMSNorm",
}
COLOURS = {2: "#0072b2", 4: "#d55e00", 8: "#009e73"}
WIDTH, HEIGHT = 800, 320
LEFT, PANEL_WIDTH, PANEL_STEP = 56, 330, 390
TOP, BOTTOM = 66, 256


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words, quote=False)}</text>'


def panel(left: int, title: str, gains: dict[Case, float], highest: float) -> list[str]:
    tokens = sorted({case[3] for case in gains})

    def x(count: int) -> float:
        return left + PANEL_WIDTH * (tokens.index(count) + 0.5) / len(tokens)

    def y(gain: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * gain / highest

    heading = f"{title}: {geometric_mean(gains.values()):.2f}×"
    parts = [text(left, TOP - 14, heading, 'font-weight="bold"')]
    for halves in range(round(2 * highest) + 1):
        height, colour = y(halves / 2), "#222" if halves == 2 else "#ddd"
        parts.append(f'<path d="M{left} {height:.0f}h{PANEL_WIDTH}" stroke="{colour}"/>')
        parts.append(text(left - 6, height + 4, f"{halves / 2:g}×", 'text-anchor="end"'))
    parts.append(text(left + 4, y(1) + 15, "TensorRT-LLM", 'fill="#555"'))
    parts += [text(x(count), BOTTOM + 18, str(count), 'text-anchor="middle"') for count in tokens]
    parts.append(text(left + PANEL_WIDTH / 2, BOTTOM + 35, "tokens", 'text-anchor="middle"'))
    for world, hidden in sorted({case[1:3] for case in gains}):
        cases = sorted(case for case in gains if case[1:3] == (world, hidden))
        points = " ".join(f"{x(case[3]):.0f},{y(gains[case]):.0f}" for case in cases)
        dashes = "5 3" if hidden > min(case[2] for case in gains) else "none"
        stroke = f'stroke="{COLOURS[world]}" stroke-width="2" stroke-dasharray="{dashes}"'
        parts.append(f'<polyline points="{points}" fill="none" {stroke}/>')
    return parts


def main(method: str, card: str, paths: list[str]) -> None:
    rows = read(paths)
    ours, theirs = fastest(rows, "rankfold", {"auto"}), fastest(rows, "trtllm", PEER_ALGOS)
    cases = [case for case in ours if case in theirs and case[0] in PANELS]
    gains = {case: theirs[case] / ours[case] for case in cases}
    if {case[0] for case in gains} != set(PANELS):
        sys.exit(f"the files need rankfold's auto rows, and TensorRT-LLM's\n{__doc__}")
    highest = math.ceil(2 * max(gains.values())) / 2
    title = f"Speed over TensorRT-LLM's best, {method}: bf16, all ranks on one {card}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}"'
        ' font-family="sans-serif" font-size="12" fill="#222">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
        text(LEFT, 24, title, 'font-size="15" font-weight="bold"'),
    ]
    for number, (op, name) in enumerate(PANELS.items()):
        of_op = {case: gain for case, gain in gains.items() if case[0] == op}
        parts += panel(LEFT + number * PANEL_STEP, name, of_op, highest)
    for number, (world, colour) in enumerate(COLOURS.items()):
        style = f'fill="{colour}" font-weight="bold"'
        parts.append(text(LEFT + 70 * number, HEIGHT - 8, f"{world} ranks", style))
    narrow, wide = min(case[2] for case in gains), max(case[2] for case in gains)
    parts.append(text(LEFT + 220, HEIGHT - 8, f"solid: hidden size {narrow}; dashed: {wide}"))
    print(*parts, "</svg>", sep="\n")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2], sys.argv[3:])
