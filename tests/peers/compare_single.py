"""Prints rankfold's times on one GPU beside the fastest peer's, as a Markdown table.

Usage: compare_single.py SINGLE_GPU.csv...    (rankfold's file and the peers', in any order)
"""

import sys

from compare import read

Case = tuple[str, int]  # op, elements

# A warm row reads from the cache, and a flat bucket is one tensor where the op has 148.
UNLIKE_VARIANTS = {"warm", "flat_bucket"}
GPT2_ELEMENTS = 124_439_808


def fastest(rows: list[dict[str, str]]) -> dict[Case, tuple[float, str]]:
    best: dict[Case, tuple[float, str]] = {}
    for row in rows:
        if row["timing"] == "graph" and row["variant"] not in UNLIKE_VARIANTS:
            case, entry = (
                (row["op"], int(row["elements"])),
                (float(row["microseconds"]), row["peer"]),
            )
            best[case] = min(best.get(case, entry), entry)
    return best


def main(paths: list[str]) -> None:
    rows = read(paths)
    ours = fastest([row for row in rows if row["peer"] == "rankfold"])
    theirs = fastest([row for row in rows if row["peer"] != "rankfold"])
    halves = [theirs.get((op, GPT2_ELEMENTS)) for op in ("clip_grad_norm", "adamw")]
    if halves[0] and halves[1]:
        theirs["clip_adamw", GPT2_ELEMENTS] = (halves[0][0] + halves[1][0], halves[1][1])
    if step := ours.get(("mixed_step", GPT2_ELEMENTS)):
        ours["mixed_step_compiled", GPT2_ELEMENTS] = step
    cases = [case for case in ours if case in theirs]
    if not cases:
        sys.exit(f"the files have no op in common\n{__doc__}")
    print("| Op | Elements | rankfold, µs | Peer, µs | Peer | Gain |")
    print("|---|---:|---:|---:|---|---:|")
    for case in cases:
        (time, _), (peer_time, peer) = ours[case], theirs[case]
        gain = peer_time / time
        print(
            f"| `{case[0]}` | {case[1]:,} | {time:.4g} | {peer_time:.4g} | {peer} | {gain:.2f}× |"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
