from xml.etree import ElementTree

import pytest

import tapegraph as tg
from tapegraph import nn
from tapegraph.viz import render
from tests.helpers import leaf

SVG = "{http://www.w3.org/2000/svg}"
needs_graphviz = pytest.mark.skipif(
    render.renderer() in (None, render.PLAIN), reason=f"needs Graphviz: {render.remedy()}"
)
pytestmark = pytest.mark.filterwarnings("ignore:drawing with a plain layout")


@pytest.fixture
def unloadable(monkeypatch):
    """pygraphviz as it is on a system that lacks the libraries which its wheel needs."""
    monkeypatch.setattr(render, "_import_error", lambda: ImportError("libgobject-2.0.so.0: cannot open"))
    monkeypatch.setenv("PATH", "")


@pytest.fixture(params=[pytest.param("graphviz", marks=needs_graphviz), "plain"])
def each_layout(request):
    if request.param == "plain":
        request.getfixturevalue("unloadable")


@pytest.fixture
def graph():
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU())
    with tg.Graph() as g:
        y = model(tg.tensor([[1.0, 2, 3]], name="x")).sum()
    g.backward(y)
    return g


def texts(svg):
    return [each.text for each in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_summary(graph):
    header, first, *_, last = graph.summary().splitlines()
    assert header.split() == ["#", "op", "scope", "inputs", "outputs", "line"] and last == "3 ops"
    assert " ".join(first.split()).startswith(
        "0 linear Sequential / 0 (Linear) x: float32[1, 3], weight: float32[2, 3], bias: float32[2] "
        "float32[1, 2] test_viz.py:"
    )


def test_the_edges_follow_the_data(graph):
    pygraphviz = pytest.importorskip("pygraphviz", exc_type=ImportError)
    parsed = pygraphviz.AGraph(string=graph.to_dot())
    edges = {tuple(node.attr["label"].partition("\\n")[0] for node in edge) for edge in parsed.edges()}
    assert edges == {
        ("x", "linear"),
        ("weight", "linear"),
        ("bias", "linear"),
        ("linear", "relu"),
        ("relu", "sum"),
    }


@needs_graphviz
def test_the_suffix_picks_the_format(graph, tmp_path):
    for name, start in ("a.svg", b"<?xml"), ("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.dot", b"digraph"):
        graph.draw(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    assert {"linear", "0 (Linear)", "float32[2, 3]"} <= set(texts(graph._repr_svg_()))
    with pytest.raises(ValueError, match=r"\.svg"):
        graph.draw(tmp_path / "a.txt")
    with pytest.raises(FileNotFoundError, match="missing"):
        graph.draw(tmp_path / "missing" / "a.svg")
    assert texts(tg.Graph()._repr_svg_()) == []


def test_where_pygraphviz_cannot_load_svg_still_works(graph, tmp_path, unloadable):
    with pytest.warns(UserWarning, match="plain layout.*libgobject"):
        graph.draw(tmp_path / "a.svg")
    svg = (tmp_path / "a.svg").read_text()
    assert {"x", "weight", "linear", "relu", "sum", "Sequential / 1 (ReLU)"} <= set(texts(svg))
    assert svg.count("marker-end") == 5
    with pytest.raises(RuntimeError, match="libgobject"):
        graph.draw(tmp_path / "a.png")


def test_without_graphviz_only_dot_files_work(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(render, "renderer", lambda: None)
    graph.draw(tmp_path / "a.dot")
    assert (tmp_path / "a.dot").read_text() == graph.to_dot() and graph._repr_svg_() is None
    with pytest.raises(RuntimeError, match=r"tapegraph\[draw\]"):
        graph.draw(tmp_path / "a.svg")


@pytest.mark.usefixtures("each_layout")
@pytest.mark.parametrize(
    "name",
    [
        "<x> <y>",
        "dir\\",
        "enc:w",
        'say "hi"',
        '\\"',
        "a\\nb \\N",
        "&lt; &amp; &",
        "<script>x</script>",
        "{a|b}",
        "é漢",
    ],
)
def test_names_are_shown_literally(name):
    with tg.Graph() as g, tg.scope(name):
        tg.exp(leaf(1.0, name=name))
    assert texts(g._repr_svg_()).count(name) == 2
    assert g.summary().count(name) == 2


@pytest.mark.usefixtures("each_layout")
def test_control_characters_are_spelled_out():
    with tg.Graph() as g:
        tg.exp(leaf(1.0, name="a\n\0\udc80"))
    assert "a\\n\\x00\\udc80" in texts(g._repr_svg_())


@pytest.mark.usefixtures("each_layout")
@pytest.mark.parametrize("scope_of", [lambda i: "loop", lambda i: f"step {i}"])
def test_a_long_tape_is_folded(scope_of):
    y = leaf(1.0)
    with tg.Graph() as g:
        for i in range(3000):
            with tg.scope(scope_of(i)):
                y = tg.tanh(y * tg.ones(()))
    shown = texts(g._repr_svg_())
    assert shown.count("3,000 times") == 3 and len(shown) < 20
    assert "5,600 more" in g.summary()
