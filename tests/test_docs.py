"""The manual's links, options, Python names and source paths lead somewhere."""

import pkgutil
import re
from pathlib import Path

import pytest
import typer.main

from edgepack import cli

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("reports/**/*.md"))]
PACKAGES = [folder.parent.name for folder in ROOT.glob("edgepack/*/__init__.py")]
FOLDERS = "|".join(["edgepack", "benchmarks", "docs", "examples", "scripts", "targets", "tests", *PACKAGES])
# The fit's data has a `models/` of its own.
NOT_SOURCES = {"models/NETWORK.param"}
OPTION = r"--[a-z][a-z-]*"
# Of rpicam-vid, systemctl and benchmarks.compare.
OTHER_TOOLS_OPTIONS = {"--flush", "--mode", "--user", "--engine", "--rounds", "--workload"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def is_defined(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


@each_page
def test_python_names_exist(page):
    text = page.read_text()
    names = set(re.findall(r"(?<![\w./])(?:edgepack|benchmarks)(?:\.\w+)+", text))
    names |= {".".join(parts) for parts in re.findall(r"from (edgepack\.[\w.]+) import (\w+)", text)}
    names -= {"edgepack.toml", "edgepack.h"}
    assert sorted(name for name in names if not is_defined(name)) == []


@each_page
def test_source_paths_exist(page):
    paths = set(re.findall(rf"(?<![\w./-])(?:{FOLDERS})/[\w./-]*[\w/]", page.read_text())) - NOT_SOURCES
    starts = (ROOT, ROOT / "edgepack", page.parent)
    assert [path for path in paths if not any((start / path).exists() for start in starts)] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\((docs/.*?)\)", prose(ROOT / "README.md"), re.MULTILINE))
    assert listed == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}


def test_pages_that_the_code_names_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("edgepack/**/*.py"))
    named = re.findall(r"docs/\w+\.md(?:#[\w-]+)?", sources)
    assert named and [link for link in named if not leads_somewhere(link, ROOT / "README.md")] == []


def test_options_that_the_manual_names_exist():
    commands = typer.main.get_command(cli.app).commands.values()
    known = {
        name for command in commands for each in command.params for name in each.opts + each.secondary_opts
    }
    for program in ("options.c", "edgepack_frigate.py"):
        known |= set(re.findall(OPTION, (ROOT / "edgepack/runtime" / program).read_text()))
    named = {name for page in MANUAL for name in re.findall(rf"`(?:\w+ )?({OPTION})", prose(page))}
    assert len(named) > 50 and named - known - OTHER_TOOLS_OPTIONS == set()
