"""The manual's own head, read from the manual."""

import re
from pathlib import Path

_PAGE = (Path(__file__).parents[2] / "docs" / "heads.md").read_text(encoding="utf-8")
_EXAMPLES = re.findall(r"```python\n(.*?)```", _PAGE, re.DOTALL)
SOURCE = next(example for example in _EXAMPLES if "ps.heads.define(" in example)

_names = {"__name__": __name__}
exec("import jax, jax.numpy as jnp, policysample as ps\n" + SOURCE, _names)
Laplace, laplace = _names["Laplace"], _names["laplace"]
