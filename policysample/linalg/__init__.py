"""Linear algebra on the last two axes, tuned for large batches of small matrices.

float16 and bfloat16 are computed in float32. A bad matrix gives NaN in its own row alone, and a
zero gradient if the loss leaves that row out.
"""

from policysample.linalg._cholesky import cholesky, logdet

__all__ = ["cholesky", "logdet"]
