from html.parser import HTMLParser

import buildprof
from tests.support import mlp, model_of

HOSTILE = "$\\frac$</text></svg><script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_names_as_text(saved, tmp_path):
    proto = model_of(mlp, 1)
    for index, node in enumerate(proto.graph.node):
        node.name = f"{HOSTILE}{index}"
    page = Page(buildprof.diagnose(saved(proto), out=tmp_path / "run").folder / "report.html")
    assert page.tags.count("svg") == 4  # ops, trials, phases and layers
    assert "script" not in page.tags and HOSTILE in page.text
    assert all(link.startswith("#") for link in page.links)
    assert "Built an engine" in page.text and "Compiling a ForeignNode" in page.text
