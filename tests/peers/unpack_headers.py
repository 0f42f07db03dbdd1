"""Unpacks from a FlashInfer wheel the headers that the benchmark includes, and their licences.

Usage: unpack_headers.py WHEEL
"""

import posixpath
import re
import sys
from pathlib import Path
from zipfile import ZipFile

ROOTS = ["flashinfer/data/include/", "flashinfer/data/spdlog/include/"]
ENTRY_HEADERS = [
    "comm/trtllm_allreduce_fusion.cuh",
    "comm/trtllm_moe_allreduce_fusion.cuh",
    "comm/vllm_custom_all_reduce.cuh",
    "norm.cuh",
]


def unpack(wheel: ZipFile, name: str, target: str) -> None:
    path = Path("third_party", target)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(wheel.read(name))


def main(wheel: ZipFile) -> None:
    names = set(wheel.namelist())
    todo = [f"{ROOTS[0]}flashinfer/{header}" for header in ENTRY_HEADERS]
    seen = set()
    while todo:
        name = todo.pop()
        if name in seen:
            continue
        seen.add(name)
        root = next(r for r in ROOTS if name.startswith(r))
        unpack(wheel, name, "include/" + name.removeprefix(root))
        for included in re.findall(r'#\s*include\s*["<]([^">]+)', wheel.read(name).decode()):
            folders = [posixpath.dirname(name), *ROOTS]
            places = [posixpath.normpath(posixpath.join(d, included)) for d in folders]
            todo += [p for p in places if p in names][:1]
    for name in names:
        if re.search(r"dist-info/licenses/(LICENSE|NOTICE)$", name):
            unpack(wheel, name, posixpath.basename(name))
    print(f"unpacked {len(seen)} headers into third_party/include")


if __name__ == "__main__":
    with ZipFile(sys.argv[1]) as archive:
        main(archive)
