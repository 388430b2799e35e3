"""For tools that choose their files' names themselves: replace only what they wrote before."""

import json
import zlib
from pathlib import Path

import numpy as np

from common import Array, open_array, read_json, require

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
