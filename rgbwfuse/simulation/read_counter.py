"""Count how often each index of a dataset has been read, across loader workers."""

from pathlib import Path

_COUNTER_BYTES = 4
_COUNTERS_PER_FILE = 2**14  # bounds the file size, whatever the dataset's length


def increment_read_count(directory: Path, rank: int, index: int) -> int:
    """Return the number of earlier reads of `index` on `rank`, and add one.

    The counters are files in `directory`, so workers share them under every start method, and they outlive workers.
    """
    file_number, position = divmod(int(index), _COUNTERS_PER_FILE)
    path = directory / f"reads-{rank}-{file_number}"
    path.touch()
    with path.open("r+b", buffering=0) as stream:
        stream.seek(position * _COUNTER_BYTES)
        read_count = int.from_bytes(stream.read(_COUNTER_BYTES))
        stream.seek(position * _COUNTER_BYTES)
        stream.write((read_count + 1).to_bytes(_COUNTER_BYTES))
    return read_count
