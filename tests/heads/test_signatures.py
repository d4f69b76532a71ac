"""A type checker and `inspect` see each head's own arguments."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import policysample as ps
from tests.support import raises

HEADS = [name for name in ps.heads.__all__ if inspect.ismodule(getattr(ps.heads, name))]


@pytest.mark.parametrize("head", [ps.categorical, ps.bernoulli])
def test_a_missing_argument_has_its_own_name(head):
    with raises(TypeError, "sample() missing 1 required positional argument: 'logits'"):
        head.sample(jax.random.key(0))
    with raises(TypeError, "entropy() got an unexpected keyword argument 'params'"):
        head.entropy(params=[0.0])


def calls(name):
    """Lines of a program, each with whether it is wrong."""
    head, size = f"ps.{name}", "(2, 3)" if name == "multi_categorical" else "2"
    x, made = f"of_{name}", f"{head}.from_output([0.0], size={size})"
    given = f"{'params' if hasattr(getattr(ps, name), 'Params') else 'logits'}={x}"
    arguments = {
        "sample": f"key, {given}, shape=2, offset=1",
        "sample_and_log_prob": f"key, {given}, shape=2, offset=1",
        "log_prob": f"{given}, action=[0]",
        "entropy": given,
        "kl": f"p={x}, q={x}",
        "mode": given,
        "output_size": f"size={size}",
        "from_output": f"flat=[0.0], size={size}",
    }
    yield f"{x} = {made}", False
    yield f"as_head({head})", False
    for function, right in arguments.items():
        yield f"{head}.{function}({right})", False
        yield f"{head}.{function}({right}, unknown=1)", True
        yield f"{head}.{function}({right}).no_such_attribute", True
    yield f"{head}.entropy(None)", True


@pytest.mark.slow
def test_mypy_accepts_right_calls_and_refuses_wrong_ones(tmp_path):
    pytest.importorskip("mypy")
    lines = [
        ("import jax, policysample as ps", False),
        ("def as_head(head: ps.Head) -> None: ...", False),
        ("key = jax.random.key(0)", False),
        *(line for name in HEADS for line in calls(name)),
    ]
    (program := tmp_path / "program.py").write_text("\n".join(line for line, _ in lines))
    command = [sys.executable, "-m", "mypy", program]
    output = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    refused = {int(n) for n in re.findall(r"program.py:(\d+): error", output.stdout)}
    assert [x for n, (x, wrong) in enumerate(lines, 1) if (n in refused) != wrong] == []
