"""Read one epoch of a large memory-mapped file, and watch the process's own memory (Linux)."""

import argparse
import re
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import policysample as ps

_FRAME, _SIZE = (84, 84), 256


def _anonymous_megabytes() -> float:
    (kilobytes,) = re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1000


def main() -> None:
    """Print the growth of anonymous memory over the epoch, in minibatches."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4, help="size of the temporary file")
    rows = int(parser.parse_args().gigabytes * 1e9 / np.prod(_FRAME)) // _SIZE * _SIZE
    with tempfile.TemporaryDirectory() as folder:
        frames = np.memmap(Path(folder, "frames"), np.uint8, "w+", shape=(rows, *_FRAME))
        frames[:] = 1
        batches = ps.lazy.minibatches(jax.random.key(0), ps.lazy.of(frames), _SIZE)
        corner = jax.jit(lambda batch: batch[:, 0, 0].min())
        corner(ps.lazy.materialize(batches[0])).block_until_ready()  # Compilers take memory too.
        before = peak = _anonymous_megabytes()
        started = time.perf_counter()
        for batch in ps.lazy.prefetch(batches):
            assert corner(batch) == 1
            peak = max(peak, _anonymous_megabytes())
    seconds, growth = time.perf_counter() - started, peak - before
    print(f"{frames.nbytes / 1e9:.1f} GB in {seconds:.1f} s, from {before:.0f} MB of own memory")
    print(f"growth {growth:.1f} MB, or {growth * 1e6 / batch.nbytes:.1f} minibatches")


if __name__ == "__main__":
    main()
