"""What the devices exchange in a compiled program."""

import json
import math
import re

_COLLECTIVE = re.compile(r"= (.*?) ((?:all-|collective-|reduce-scatter)[\w-]*)\(")


def exchanges(compiled):
    """The kind of collective and the number of entries, for each array that one returns."""
    return [
        (kind, math.prod(json.loads(shape)))
        for shapes, kind in _COLLECTIVE.findall(compiled.as_text())
        for shape in re.findall(r"\[[\d,]*\]", shapes)
    ]
