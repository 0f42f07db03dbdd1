"""Prints rankfold's times beside the peers' best, as Markdown tables.

Usage: compare.py ALLREDUCE.csv...    (rankfold's file and the peers', in any order)
"""

import csv
import sys
from statistics import geometric_mean

Case = tuple[str, int, int, int]  # op, world, hidden, tokens
SMALL_TOKENS = 128
PEER_ALGOS = {"oneshot", "twoshot", "auto"}

# Our algo, the peer that does the same job with its algos, and the fewest tokens that are compared.
CONTESTS = [
    ("auto", "trtllm", PEER_ALGOS, 1),
    ("auto", "stateless", PEER_ALGOS, 1),
    ("auto", "nccl", PEER_ALGOS, 1),
    ("zero_copy", "vllm", PEER_ALGOS, 32),
    ("auto", "rankfold", {"unfused"}, 1),
    ("auto", "rankfold", {"unsharded"}, 1),
]


def read(paths: list[str]) -> list[dict[str, str]]:
    rows: list[dict[str, str]] = []
    for path in paths:
        with open(path) as file:
            rows += csv.DictReader(file)
    return rows


def fastest(rows: list[dict[str, str]], peer: str, algos: set[str]) -> dict[Case, float]:
    times: dict[Case, float] = {}
    for row in rows:
        if row["peer"].startswith(peer) and row["algo"] in algos:
            case = (row["op"], int(row["world"]), int(row["hidden"]), int(row["tokens"]))
            times[case] = min(times.get(case, float("inf")), float(row["microseconds"]))
    return times


def print_table(
    title: str, cases: list[Case], ours: dict[Case, float], theirs: dict[Case, float]
) -> None:
    tokens = sorted({case[3] for case in cases})
    print(f"\n{title} in µs, by tokens\n")
    print("| Ranks | Hidden |", *(f"{count} |" for count in tokens))
    print("|---:" * (2 + len(tokens)) + "|")
    for world, hidden in sorted({case[1:3] for case in cases}):
        row = sorted(case for case in cases if case[1:3] == (world, hidden))
        print(f"| {world} | {hidden} |", *(f"{ours[c]:.4g} / {theirs[c]:.4g} |" for c in row))
    print()
    for label, low, high in [
        ("all", 0, tokens[-1]),
        (f"up to {SMALL_TOKENS}", 0, SMALL_TOKENS),
        (f"over {SMALL_TOKENS}", SMALL_TOKENS + 1, tokens[-1]),
    ]:
        gains = [theirs[c] / ours[c] for c in cases if low <= c[3] <= high]
        if not gains:
            continue
        print(f"{label} tokens: geometric mean {geometric_mean(gains):.2f}x, ", end="")
        print(f"worst {min(gains):.2f}x, best {max(gains):.2f}x")


def main(paths: list[str]) -> None:
    rows, tables = read(paths), 0
    for algo, peer, algos, fewest in CONTESTS:
        ours, theirs = fastest(rows, "rankfold", {algo}), fastest(rows, peer, algos)
        rival = min(algos) if peer == "rankfold" else peer
        cases = [case for case in ours if case in theirs and case[3] >= fewest]
        for op in sorted({case[0] for case in cases}):
            of_op = [case for case in cases if case[0] == op]
            print_table(f"{op}: rankfold's {algo} / {rival}", of_op, ours, theirs)
            tables += 1
    if tables == 0:
        sys.exit(f"the files need rankfold's rows, and a peer's for the same cases\n{__doc__}")


if __name__ == "__main__":
    main(sys.argv[1:])
