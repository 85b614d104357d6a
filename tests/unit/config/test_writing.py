import pytest
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from connector.config import references
from connector.config.writing import WithReferences, add_comment, dump, flow_list, scalar
from connector.config.yaml import Document

ODD_TEXTS = ["${HOME}", "$${", "null", "*", "a: b", "a #b", "- a", "'\"", "a\nb: c", "a\x85b", "a\u2028b", "\x1b\u202e"]


@pytest.mark.parametrize(
    "text", [*ODD_TEXTS, "?a", ": a", "a, b", "NULL", r"/a\.b/", "word " * 1000], ids=lambda text: ascii(text[:10])
)
def test_any_text_stays_on_its_line_and_loads_as_it_was(text, tmp_path):
    written = dump(CommentedMap(value=text, block=[text], flow=flow_list([text])))
    assert [line.isprintable() for line in written.splitlines()] == [True] * 4
    loaded = references.expand(Document(written.encode()).values, tmp_path)
    assert loaded == {"value": text, "block": [text], "flow": [text]}
    by_hand = f"value: {scalar(text)}\nflow: [{scalar(text)}]"
    assert references.expand(Document(by_hand.encode()).values, tmp_path) == {"value": text, "flow": [text]}


def test_only_marked_text_keeps_its_references():
    assert dump(CommentedMap(a=WithReferences("${A}"), b="${B}")) == "a: ${A}\nb: $${B}\n"


def test_a_comment_follows_its_entry_after_two_spaces():
    config = CommentedMap(value="a", flow=flow_list(["b"]), block=CommentedSeq(["c"]))
    for key in config:
        add_comment(config, key, f"on {key}")
    add_comment(config["block"], 0, "on c")
    assert dump(config) == "value: a  # on value\nflow: [b]  # on flow\nblock:  # on block\n  - c  # on c\n"
