"""Patterns match what Python's `re` matches, or are refused with the fix. test_limits.py bounds their cost."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from connector.config.patterns import pattern
from connector.config.regex import BadRegex, regex
from connector.model.names import TableName

DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
IOTA = "\N{GREEK SMALL LETTER IOTA}"
NAMES = [
    *("public.orders", "PUBLIC.Orders", "public.orders_tmp", "sales.log_12", "sales.log_", "salesx.a", "pg_x.a"),
    *("public.größe", "public.GRÖẞE", "public.注文", "sales.log_१२", "public.a b", "public.a\u00a0b", "public.a-b"),
    *("public.İl", f"public.{DOTLESS_I}l", "public.il", f"public.{IOTA}", "public.a\nb", "public.aaa", "public.$]"),
]


@pytest.mark.parametrize(
    "expression",
    [
        *(r"public\.\w+", r"public\.[\w ]+", r"public\.\w\W\w", r"public\.[^\W\d_]+", r"public\.a[\W_]b"),
        *(r"sales\.log_\d+", r"sales\.\D+", r"public\.a\sb", r"public\.\S+", r"public\.[^\S]*a[^\S]b"),
        *(r"public\.größe", r"public\.gr\u00f6.e", r"public\.il", r"public\.[a-z]l", r"public\.[^a-z]+"),
        *(r"public\.a{,3}", r"public\.a{03}", r"\Apublic\.orders\Z", r"^public\.orders$", r"public\.[]$]+"),
        *(r"(?s)public\.a.b", r"public\.a.b", r"(?P<schema>sales)\..*?", r"sales(?#why)\..*", r"\w{1,63}\.\w{1,63}"),
        # The importer has written each of these.
        *(r"(?!(?:public|sales)\.).*", r"(?:(?!pg_).*)\..*", r"(?:^(?!pg_)(?!sales).*)\..*", r"^(?!.*_tmp$).*$"),
        r"public\.(?!orders_).*",
    ],
)
def test_an_expression_matches_what_it_does_in_python(expression):
    expected = [name for name in NAMES if re.fullmatch(expression, name, re.IGNORECASE)]
    assert expected
    assert [name for name in NAMES if pattern(f"/{expression}/").matches(TableName(*name.split(".")))] == expected


ATOMS = st.sampled_from(["a", "B", "é", "i", ".", r"\.", r"\d", r"\s", r"[^a\d]", "[h-j]", "^", "$"])
EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds(str.format, st.sampled_from(["{}{}", "{}|{}", "(?!{}){}", "((?!{}){})"]), inner, inner)
        | st.builds(str.format, st.sampled_from(["({})", "(?:{})*", "({})?", "({}){{,2}}"]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=200, deadline=None)
@given(EXPRESSIONS, st.lists(st.text("abÉİ.१ ", max_size=3), min_size=10, max_size=10))
def test_any_expression_agrees_with_python_unless_its_look_ahead_is_refused(expression, texts):
    try:
        ours = regex(expression)
    except BadRegex as error:
        assert "(?!" in expression
        assert "look-around" in error.problem
    else:
        theirs = re.compile(expression, re.IGNORECASE)
        assert [ours.matches(text) for text in texts] == [bool(theirs.fullmatch(text)) for text in texts]


@pytest.mark.parametrize(
    ("expression", "fix"),
    [
        (r".*(?<!_tmp)", "exclude_tables"),
        (r"((?!tmp).)*", "exclude_tables"),
        (r"(?!a).*|b", "exclude_tables"),
        (r"(?=public).*", "exclude_tables"),
        (r"(\w+)\.\1", "Spell the alternatives out"),
        (r"public\.\bt", "what stands at the boundary"),
        (r"public\.[[:alpha:]]+", "List the characters"),
        (r"public\.a++", "Write a plain one"),
        (r"public\.(?>a)", "Write a plain one"),
        (r"a{1001}", "Write `*` or `+`"),
        (r"(a{900}){900}", "smaller counts"),
        (r"public\.(a", "RE2's syntax"),
        (r"(?!a", "Close the group"),
    ],
)
def test_what_re2_cannot_match_is_refused_with_the_fix(expression, fix):
    with pytest.raises(BadRegex) as caught:
        pattern(f"/{expression}/")
    assert expression in str(caught.value)
    assert fix in str(caught.value)


def test_a_hyphen_after_a_class_is_itself_as_in_java():
    assert [regex(r"[\w-~]").matches(text) for text in "a-~|"] == [True, True, True, False]


def test_a_star_stays_within_its_part_of_the_name():
    assert not pattern("a*.c").matches(TableName("a", "b.c"))
    assert pattern("a*.c").matches(TableName("a.b\n", "c"))


def test_patterns_that_differ_only_in_spelling_are_one():
    assert len({pattern(text) for text in ("t", "public.t", '"public"."t"')}) == 1
    assert len({pattern(text) for text in ("t*", "public.t**", '"public".t*')}) == 1
    assert len({pattern(text) for text in ("t", "t*", '"t*"', "/t/", "/t*/")}) == 5
