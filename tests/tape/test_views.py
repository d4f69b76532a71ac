from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np

from policysample import tape


def layer(x):
    for _ in range(30):
        x = jnp.sin(x)
        x = 2 * x
    return x


def loss(x):
    harmless = layer(x)
    spoiled = jnp.log(x)
    return (harmless + spoiled).sum()


def test_large_graphs_fold_by_function_and_mark_the_faulty_path():
    t = tape.record(loss, np.zeros(2))
    rows = t.text().splitlines()[2:7]
    assert "layer, 60 nodes" in rows[1]
    assert "harmless = layer(x)" in rows[1]
    assert [row[0] for row in rows[:4]] == [" ", " ", ">", "!"]
    assert t.text(rows=100).count(" sin ") == 30
    drawing = ElementTree.fromstring(t._repr_svg_())
    arcs = drawing.findall("{*}path")
    assert (len(drawing.findall("{*}circle")), len(arcs)) == (4, 4)
    assert sum(arc.get("stroke-width") == "2" for arc in arcs) == 1


def test_names_and_source_lines_stay_text():
    def named(p):
        return jnp.sqrt(p["</text><script>&"])

    named.__name__ = "\x1b[2J<b>"
    t = tape.record(named, {"</text><script>&": 0.0})
    drawing = ElementTree.fromstring(t.svg())
    assert {part.tag.split("}")[1] for part in drawing} == {"rect", "path", "circle", "text"}
    assert 'jnp.sqrt(p["</text><script>&"])' in "".join(drawing.itertext())
    assert "\x1b" not in t.text()
