"""Host sources that tell what was read."""

import numpy as np


class Counting:
    """Rows of a list or an array, with a log of the ids asked for."""

    def __init__(self, rows):
        self.rows, self.reads = rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        assert type(i) is int
        self.reads.append(i)
        return self.rows[i]


def memmap(folder, data):
    np.save(folder / "rows.npy", data)
    return np.load(folder / "rows.npy", mmap_mode="r")
