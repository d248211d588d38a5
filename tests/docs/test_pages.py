"""The manual's links lead somewhere, and the settings that it types exist."""

import re
import runpy
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from support import ROOT

from accel_train.config.keys import FAMILIES, family_member, key_types
from accel_train.config.settings import Settings

pytestmark = pytest.mark.quick

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = (found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    targets = (child.attrs.get("href") or child.attrs.get("src") for child in inline)
    return [target for target in targets if target and "://" not in target]


def leads_somewhere(link, folder, page=None):
    name, _, anchor = link.partition("#")
    path = folder / name if name else page
    return path.exists() and (not anchor or anchor in anchors(path))


def test_every_link_has_its_page_and_heading():
    every = [(page, link) for page in PAGES for link in links(page)]
    assert [(page.name, link) for page, link in every if not leads_somewhere(link, page.parent, page)] == []


def test_every_page_that_the_code_names_exists():
    folders = ("accel_train", "accelerate_configs", "benchmarks", "examples", "recipes")
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".yaml", ".sh")]
    named = {link for path in files for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text("utf-8"))}
    assert named
    assert [link for link in named if not leads_somewhere(link, ROOT)] == []


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - set(links(ROOT / "README.md")) == set()


def test_every_setting_that_a_page_types_exists():
    members = [{family: family_member(family, name)} for family in FAMILIES for name in FAMILIES[family].names()]
    known = {key for member in members for key in key_types(Settings, member)}
    typed = rf"(?<![\w./-])(?:{'|'.join(Settings.model_fields)})\.[\w.]+(?==)"
    for page in ROOT.glob("docs/*.md"):
        keys = re.findall(typed, page.read_text("utf-8"))
        assert [key for key in keys if not any(f"{key}.".startswith(f"{each}.") for each in known)] == [], page.name


def test_the_readmes_chart_shows_the_recorded_figures():
    runpy.run_path(ROOT / "benchmarks/chart.py")["chart"](Path("speed.svg"))
    drawn, kept = (
        re.findall(r">([^<]+)</text>", (each / "speed.svg").read_text("utf-8")) for each in (Path(), ROOT / "docs")
    )
    assert "BERT-base" in drawn
    assert kept == drawn, "Draw it again: python benchmarks/chart.py"
