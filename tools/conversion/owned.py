"""The tools replace only what they could have written."""

import json
import mmap
import re
import zlib
from pathlib import Path

import numpy as np

from common import Array, open_array, read_json, require

PICTURE = rb"Matplotlib v"  # the mark of its files
RECORD = ".written.json"  # in each folder: the names and checksums of the arrays written there


def checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


def save_arrays(folder: Path, arrays: dict[str, Array]) -> None:
    """Write all of them, or none if one would replace another's file."""
    path = folder / RECORD
    record = read_json(path) if path.exists() else {}
    for name, array in arrays.items():
        if (folder / name).exists():
            ours = checksum(open_array(str(folder / name))) in (record.get(name), checksum(array))
            require(ours, f"{folder / name} was not written by this tool; move it, and run again")
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        partial = folder / f"{name}.partial"
        with partial.open("wb") as file:
            np.save(file, array)
        partial.replace(folder / name)
        record[name] = checksum(array)
        path.write_text(json.dumps(record))
        print(f"wrote {folder / name} {array.shape}")


def require_own(path: Path, mark: bytes, writer: str) -> None:
    """Refuse to replace a file unless it holds the `mark`, a pattern, of what `writer` writes."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            ours = bool(re.search(mark, content))
        require(ours, f"{path} is not what {writer} wrote; remove it, or choose another name")
