"""Promises about the package as a whole."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import jax
import pytest

import policysample as ps
from policysample.agents.base import BUILT_IN

ROOT = Path(__file__).parents[1]


def public_objects(module):
    for name in module.__all__:
        member = getattr(module, name)
        if isinstance(member, ModuleType):
            yield from public_objects(member)
        elif inspect.isroutine(member) or inspect.isclass(member):
            yield f"{module.__name__}.{name}", member


def test_importing_is_light():
    program = """
import sys, jax
settings = dict(jax.config.values)
import policysample
assert dict(jax.config.values) == settings
assert not {"optax", "matplotlib", "tqdm", "gymnasium", "safetensors", "h5py"} & set(sys.modules)
assert not {"jax.extend", "jax.scipy.special"} & set(sys.modules)  # Each adds a tenth of a second.
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
assert policysample.agents.ppo.train
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def shared_arguments(*owners):
    """A module or a class may list, once, the arguments that its functions share."""
    return re.findall(r"^ *- `(\w+)`: ", "\n".join(x.__doc__ or "" for x in owners), re.MULTILINE)


def documentation_gaps(name, member, shared=()):
    # A method may inherit its docstring, and a class may not.
    doc = inspect.cleandoc(
        (member.__doc__ if inspect.isclass(member) else inspect.getdoc(member)) or ""
    )
    # A dataclass or a named tuple with no docstring is given its signature as one.
    if not doc or doc.startswith(f"{member.__name__}("):
        yield f"{name} has no docstring"
    module = sys.modules.get(name.rpartition(".")[0])
    shared = [*shared, *shared_arguments(*filter(None, [module]))]
    if inspect.isclass(member):
        shared += shared_arguments(*member.__mro__)
        for attribute, method in inspect.getmembers(member, inspect.isroutine):
            is_ours = (getattr(method, "__module__", None) or "").startswith("policysample")
            # Only JAX calls the pytree hooks.
            if is_ours and not attribute.startswith(("_", "tree_flatten", "tree_unflatten")):
                yield from documentation_gaps(f"{name}.{attribute}", method, shared)
        return
    signature = inspect.signature(member)
    args = "".join(re.findall(r"^Args:\n((?: .*\n?)+)", doc, re.MULTILINE))
    described = re.findall(r"^    \*{0,2}(\w+):", args, re.MULTILINE)
    # A docstring with no sections says what is returned, and names the other arguments as it goes.
    is_prose = not args and doc.startswith(("Return ", "Require ", "As `"))
    described += re.findall(r"`(\w+)`", doc) * is_prose
    for parameter in signature.parameters:
        if parameter not in ("self", *described, *shared):
            yield f"{name} has no {parameter} under Args"
    if signature.return_annotation not in (None, "None") and not (
        is_prose or "\nReturns:\n" in doc
    ):
        yield f"{name} has no Returns"


def test_every_public_name_documents_its_arguments_and_results():
    members = dict(item for module in (ps, ps.agents, ps.plot) for item in public_objects(module))
    assert any(name.startswith("policysample.tape.") for name in members)
    gaps = [gap for item in members.items() for gap in documentation_gaps(*item)]
    assert not gaps, "\n".join(gaps)


def test_the_reference_lists_every_public_module_and_name():
    listed = set(re.findall(r"::: policysample\.(\S+)", (ROOT / "docs" / "api.md").read_text()))
    assert listed == {*ps.__all__, "plot", *(f"agents.{name}" for name in ps.agents.__all__)}


@pytest.mark.parametrize("agent", BUILT_IN)
def test_an_algorithm_uses_only_public_names(agent):
    """So a user can copy its file."""
    tree = ast.parse((ROOT / "policysample" / "agents" / f"{agent}.py").read_text())
    names = vars(importlib.import_module(f"policysample.agents.{agent}"))
    used = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("policysample"):
            used += [(sys.modules[node.module], alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute):
            assert not re.fullmatch(r"_(?!replace$|_).*", node.attr)
            owner = names.get(getattr(node.value, "id", None))
            if isinstance(owner, ModuleType) and owner.__name__.startswith("policysample"):
                used.append((owner, node.attr))
    assert len(used) > 30
    for module, name in used:
        assert "._" not in f"{module.__name__}.{name}"
        assert name in module.__all__ or isinstance(getattr(module, name), ModuleType), name


@pytest.mark.parametrize(
    "page",
    [
        # The slow tier runs on the newest JAX alone, which Flax may not have caught up with.
        pytest.param(page, id=page.name, marks=() if page.stem == "flax" else pytest.mark.slow)
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    ],
)
def test_the_manuals_examples_run(page):
    text, names = page.read_text(encoding="utf-8"), {}
    if page.stem == "flax":
        pytest.importorskip("flax.nnx", exc_type=ImportError, reason="it lags the newest JAX")
    # Network libraries broadcast their biases.
    with jax.numpy_rank_promotion("allow" if page.stem in ("flax", "equinox") else "raise"):
        for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(example, names)


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    for page in pages:
        prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
