"""A policy as one file, which runs without this library."""

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from policysample._core.extras import import_extra
from policysample._core.files import replacing
from policysample._core.types import PyTree
from policysample._kernels.dispatch import implementation
from policysample.agents._runs._errors import RunError

# A file's inputs or outputs by name, in their order.
Named = dict[str, PyTree]
# From the leaves of the inputs to those of the outputs.
Program = Callable[..., list[Any]]
_OPSET = 23
# How far a float may be from `act`'s, as a share of its output's largest, and what share of the
# numbers may be further. Compilers round a 16-bit network differently, which also flips choices.
_TOLERANCE, _TOLERANCE_IN_16_BITS = (1e-3, 0.0), (0.05, 0.125)


def write(path: Path, act: Callable[..., PyTree], examples: Named) -> None:
    """Write `act` for any batch size, if the file agrees with it on this batch of arguments."""
    match path.suffix.lower():
        case ".jax":
            import_extra("flatbuffers", "train")
            convert = _to_jax
        case ".onnx":
            import_extra("jax2onnx", "onnx")
            import_extra("onnxruntime", "onnx")
            _require_nnx()
            convert, examples = _to_onnx, examples | {"obs": _without_bfloat16(examples["obs"])}
        case _:
            raise RunError(f"the file's name must end in .jax or .onnx, got {str(path)!r}")
    inputs = {name: _plain(x) for name, x in examples.items()}
    leaves = [*_by_path(inputs).values()]

    def outputs(leaves: Sequence[jax.Array]) -> Named:
        results = act(**_from_leaves(examples, leaves))
        if "carry" in examples:
            return {"action": _plain(results[0]), "next_carry": _plain(results[1])}
        return {"action": _plain(results)}

    def one_row(*row: jax.Array) -> list[jax.Array]:
        return [x[0] for x in _by_path(outputs([x[None] for x in row])).values()]

    # A GPU's default would round the products to TF32, and so act otherwise than a CPU.
    with _refusing(path), jax.default_matmul_precision("highest"):
        expected = outputs(leaves)
        # One row is traced and then mapped, so no code has to cope with a symbolic batch size.
        traced = _traced(one_row, [x[0] for x in leaves])
        contents, reloaded = convert(jax.vmap(jaxpr_as_fun(traced)), inputs, expected)
        tolerance = _TOLERANCE_IN_16_BITS if _has_16_bit_products(traced) else _TOLERANCE
        _require_same(_by_path(expected), reloaded(*leaves), *tolerance)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(contents)


def _traced(f: Program, arguments: Sequence[Any]) -> ClosedJaxpr:
    """`f` in portable primitives, without what its results do not need, such as a critic."""
    with implementation("portable"), jax.disable_jit():  # No `jit` hides unused work.
        closed = jax.make_jaxpr(f)(*arguments)
    needed, equations = {*map(id, closed.jaxpr.outvars)}, []
    for equation in reversed(closed.jaxpr.eqns):
        is_printing = equation.primitive.name.startswith("debug_")
        is_read = not needed.isdisjoint(map(id, equation.outvars))
        if is_read or (equation.effects and not is_printing):
            needed.update(map(id, equation.invars))
            equations.append(equation)
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=equations[::-1]))


def _has_16_bit_products(traced: ClosedJaxpr) -> bool:
    products = (x for x in traced.jaxpr.eqns if "precision" in x.params)
    factors: list[Any] = [x.aval for product in products for x in product.invars]
    return any(x.dtype.itemsize == 2 for x in factors)


def _to_jax(program: Program, inputs: Named, outputs: Named) -> tuple[bytes, Program]:
    """The file's contents, and the program that is read back from them."""
    results = (*outputs.values(),) if len(outputs) > 1 else outputs["action"]

    def policy(*arguments: PyTree) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(results), program(*jax.tree.leaves(arguments)))

    (batch,) = jax.export.symbolic_shape("batch")
    like = jax.tree.map(lambda x: _with_batch(batch, x), [*inputs.values()])
    contents = jax.export.export(jax.jit(policy), platforms=("cpu", "cuda"))(*like).serialize()
    loaded, structure = jax.export.deserialize(contents), cast(Any, jax.tree.structure(like))
    return bytes(contents), lambda *x: jax.tree.leaves(loaded.call(*structure.unflatten(x)))


def _to_onnx(program: Program, inputs: Named, outputs: Named) -> tuple[bytes, Program]:
    import jax2onnx
    import onnx_ir
    import onnxruntime
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    arrays = _by_path(inputs)
    cumsum = jnp.cumsum
    try:
        model = jax2onnx.to_onnx(
            program,
            [_with_batch("batch", x) for x in arrays.values()],
            model_name="policy",
            opset=_OPSET,
            input_names=[*arrays],
            output_names=[*_by_path(outputs)],
        )
    finally:
        jnp.cumsum = cumsum  # jax2onnx leaves its own there, which takes no positional axis.
    # onnxruntime would warn of each unused constant, whenever the file is opened.
    pruned = RemoveUnusedNodesPass()(onnx_ir.from_proto(model)).model
    contents = onnx_ir.to_proto(pruned).SerializeToString()
    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    return contents, lambda *x: session.run(None, dict(zip(arrays, jax.device_get(x), strict=True)))


def _require_nnx() -> None:
    """jax2onnx needs Flax NNX, and hides why that does not load on a JAX newer than Flax knows."""
    try:
        import flax.nnx  # noqa: F401
    except (ImportError, AttributeError) as error:
        raise RunError(
            f"jax2onnx needs Flax NNX, which does not load on jax {jax.__version__} ({error}); "
            "for versions that work, run: pip install 'policysample[onnx]'"
        ) from error


def _without_bfloat16(obs: PyTree) -> PyTree:
    """onnxruntime takes only NumPy's own dtypes."""
    return jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == jnp.bfloat16 else x, obs)


def _with_batch(batch: Any, x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype)


def _require_same(expected: Named, results: list[Any], tolerance: float, outliers: float) -> None:
    for (name, x), y in zip(expected.items(), results, strict=True):
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        x, y = np.asarray(x, float), np.asarray(y, float)
        slack = tolerance * abs(x[np.isfinite(x)]).max(initial=0) if is_float else 0
        if x.shape != y.shape or (~np.isclose(y, x, 0, slack, True)).sum() > outliers * x.size:
            raise ValueError(
                f"the file's {name} would differ from act's, as it does if act draws at random or "
                "lets the rows of a batch affect each other"
            )


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    """The converters raise errors of any type, and often do not say which primitive failed."""
    try:
        yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        seen = [x for frame, _ in frames for x in frame.f_locals.values() if type(x) is JaxprEqn]
        what = f"act's operation {seen[-1].primitive.name!r}" if seen else "this policy"
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise RunError(f"cannot export {what} to {str(path)!r}: {cause}") from error


def _plain(tree: PyTree) -> PyTree:
    """`tree` with a dict for each class, such as a `NamedTuple`, which a reader would not have."""
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    if type(tree) in (tuple, list):
        return type(tree)(map(_plain, tree))
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree)
    return {jax.tree_util.keystr(key, simple=True): _plain(x) for key, x in children}


def _by_path(trees: Named) -> Named:
    """The leaves, under names such as `obs/KEY`."""
    return {
        "/".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in path)]): x
        for name, tree in trees.items()
        for path, x in jax.tree.leaves_with_path(tree)
    }


def _from_leaves(like: Named, leaves: Sequence[jax.Array]) -> Named:
    """The trees of `like`, from leaves in the order of their `_plain` ones."""
    count = itertools.count()
    numbered = {name: jax.tree.map(lambda _: next(count), x) for name, x in like.items()}
    order = jax.tree.leaves(_plain([*numbered.values()]))
    return jax.tree.map(dict(zip(order, leaves, strict=True)).get, numbered)
