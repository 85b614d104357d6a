"""The manual's examples and its list of settings are held to the code."""

import re
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from connector.cli import app
from connector.config import ConfigFile
from connector.config.file import known_paths
from connector.config.settings import Settings
from tests.support.examples import example_configs, load_example

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SECTIONS_WITH_A_PAGE = {
    "tables[].flatten": "formats.md",
    "tables[].outbox": "outbox.md",
    "outbox_messages": "outbox.md",
    "tables[].shared": "topics.md",
    "topic_routes[].shared": "topics.md",
}


@pytest.mark.parametrize("page", ["README.md", "docs/configuration.md"])
def test_the_first_example_is_a_whole_config(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "secret")
    (tmp_path / "w.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1])
    assert ConfigFile(tmp_path / "w.yaml").settings().name == "shop"


@pytest.mark.parametrize("text", example_configs(ROOT), ids=lambda text: text.split(":")[0])
def test_each_example_config_loads(text, tmp_path):
    assert load_example(text, tmp_path).name == "shop"


def test_each_page_is_in_the_readmes_list():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text().split("## Manual")[1]))
    assert listed == {page.name for page in PAGES[1:]}


def test_help_shows_no_type_for_a_flag_and_cuts_no_summary_short():
    names = [[], *([name] for name in typer.main.get_command(app).commands)]
    pages = [CliRunner().invoke(app, [*name, "--help"]).output for name in names]
    assert all("Options:" in page and "<bool>" not in page for page in pages)
    assert "..." not in pages[0].split("Commands:")[1]


def test_the_reference_lists_every_setting_and_no_other():
    table = (ROOT / "docs/configuration.md").read_text().split("## Settings")[1].split("\n## ")[0]
    listed = set(re.findall(r"^\| `([^`]+)`", table, re.MULTILINE))
    paths = set(known_paths(Settings, ()))
    leaves = paths - {path[:-1] for path in paths}
    names = {".".join(path).replace("tables.*", "tables[]").replace("routes.*", "routes[]") for path in leaves}
    for section, page in SECTIONS_WITH_A_PAGE.items():
        inside = {name for name in names if name.startswith(f"{section}.")}
        text = (ROOT / "docs" / page).read_text()
        assert [name for name in inside if not re.search(rf"\b{name.rpartition('.')[2]}[`:]", text)] == []
        names = names - inside | {section}
    assert listed == names


def test_links_lead_somewhere():
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_page_of_commands_has_each_command_with_each_of_its_flags():
    headings = dict(re.findall(r"^## `walferry (\S+) ?(.*)`", (ROOT / "docs/commands.md").read_text(), re.MULTILINE))
    commands = typer.main.get_command(app).commands
    flags = {
        name: {min(each.opts, key=len) for each in command.params if each.opts[0].startswith("-")}
        for name, command in commands.items()
    }
    assert {name: set(re.findall(r"(?<=\[)-[\w-]+", usage)) for name, usage in headings.items()} == flags


def test_the_files_that_the_docs_and_the_comments_name_exist():
    sources = [path for path in (ROOT / "connector").rglob("*") if path.suffix in (".py", ".pyx", ".pxi")]
    for file in (*PAGES, *sources):
        for path in re.findall(r"(?<![\w./-])\w+/[\w/]+\.(?:py|pyx|pxi)\b", file.read_text()):
            assert any((base / path).exists() for base in (ROOT, ROOT / "connector", file.parent)), f"{file}: {path}"
