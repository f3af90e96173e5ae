"""Draws one file of a data directory, whatever files there are, and damages it."""

import os
import re
import struct
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from damage import flip

BATCH_HEADER_BYTES = 61
# Base offset, length, leader epoch and magic lie outside the checksum.
UNCHECKED_HEADER_BYTES = 17
# Segments have the most ways to go wrong, so each kind of them is drawn this much more often.
SEGMENT_WEIGHT = 3


@dataclass
class Damage:
    kind: str
    path: Path
    how: str
    detail: str

    def __str__(self):
        return f"{self.how} {self.path}{self.detail}"


def kind_of(path):
    """A relative path without its numbers and ids, such as `plain-N/N.index`."""
    first, *rest = path.parts
    folders = ["*" if re.search(r"\d", name) else name for name in rest[:-1]]
    return re.sub(r"[0-9A-Fa-f][0-9A-Fa-f-]{15,}|\d+", "N", "/".join([first, *folders, *rest[-1:]]))


def split_batches(data):
    """Yields the position and the bytes of each whole batch, going by their lengths alone."""
    at = 0
    while at + BATCH_HEADER_BYTES <= len(data):
        end = at + 12 + struct.unpack_from(">i", data, at + 8)[0]
        if not at + BATCH_HEADER_BYTES <= end <= len(data):
            return
        yield at, bytes(data[at:end])
        at = end


def damage_one_file(directory, draw, only=""):
    """Draws the kind of file first, so that rare kinds are hit. Returns None if no kind matches `only`."""
    while True:
        kinds = defaultdict(list)
        for folder, _, names in os.walk(directory):
            for name in names:
                path = Path(folder, name).relative_to(directory)
                kinds[kind_of(path)].append(path)
        names = sorted(kind for kind in kinds if re.search(only, kind))
        if not names:
            return None
        (kind,) = draw.choices(names, [SEGMENT_WEIGHT if name.endswith(".log") else 1 for name in names])
        paths = sorted(kinds[kind])
        # The last is the active segment, or the newest of its kind.
        path = paths[-1] if draw.random() < 0.3 else paths[int(draw.random() * len(paths))]
        try:
            return Damage(kind, path, *spoil(directory / path, draw))
        except (FileNotFoundError, FileChanged):
            # A running node has removed or replaced it meanwhile.
            continue


class FileChanged(Exception):
    pass


def spoil(path, draw):
    data = path.read_bytes()
    (how,) = draw.choices(["flip", "cut", "delete"], [2, 1, 1])
    if how == "delete" or not data:
        path.unlink()
        return "delete", f" ({len(data)} bytes)"
    # Some files end in a long run of zeros that nothing reads.
    used = len(data.rstrip(b"\0")) if data.endswith(bytes(64)) and any(data) else len(data)
    starts = [at for at, _ in split_batches(data)] if path.suffix == ".log" else []
    place, share = draw.random(), draw.random()
    if starts and place < 0.5:
        reach = 1 if how == "cut" else UNCHECKED_HEADER_BYTES if place < 0.35 else BATCH_HEADER_BYTES
        start = starts[int(share * len(starts))]
        at = start + draw.randrange(reach)
        where = f"byte {at} of {len(data)}, which is byte {at - start} of a batch"
    else:
        at = 0 if how == "cut" and place > 0.9 else int(share * used)
        where = f"byte {at} of {len(data)}"
    if how == "cut":
        with path.open("r+b") as file:
            if os.fstat(file.fileno()).st_size <= at:
                raise FileChanged
            file.truncate(at)
        return how, f" before {where}"
    mask = 1 << draw.randrange(8)
    try:
        flip(path, at, mask)
    except ValueError:
        raise FileChanged from None
    return how, f" with mask {mask} at {where}"
