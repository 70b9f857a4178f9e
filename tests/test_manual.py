"""Examples that need the quick start's server are run in server/test_quickstart.py."""

import re

import click
import pytest
from click.testing import CliRunner

from halolib.cli import main
from tests.manual import (
    PAGES,
    QUICK_START,
    ROOT,
    commands,
    enter_checkout,
    inline_commands,
    programs,
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def offline(page):
    return [program for program in programs(page) if QUICK_START not in program]


def halo_commands(page):
    return [words[1:] for words in commands(page) if words[0] == "halo"]


def runnable(page):
    """Those with no placeholder that need neither a GPU nor a long search."""
    quick = (words for words in halo_commands(page) if words[0] in ("check", "simulate"))
    return [words for words in quick if words[1].startswith("recipes/")]


@pytest.mark.hub
@pytest.mark.parametrize("page", list(filter(offline, PAGES)), ids=lambda page: page.stem)
def test_a_pages_programs_run_one_after_another(page, tmp_path, monkeypatch):
    enter_checkout(tmp_path, monkeypatch)
    names = {"__name__": "example"}
    for program in offline(page):
        exec(compile(program, page.name, "exec"), names)
    assert len(names) > 2


@pytest.mark.hub
@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.stem)
def test_a_pages_quick_commands_succeed(page, tmp_path, monkeypatch):
    enter_checkout(tmp_path, monkeypatch)
    for words in runnable(page):
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output


@each_page
def test_every_command_names_real_flags_and_files(page):
    written = commands(page) + inline_commands(page)
    for words in (words[1:] for words in written if words[0] == "halo"):
        command = main
        while words and isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        known = {flag for param in command.params for flag in param.opts + param.secondary_opts}
        assert set(re.findall(r"--[\w-]+", " ".join(words))) <= known
    for word in (word for words in written for word in words):
        if word.startswith(("recipes/", "tests/", "benchmarks/")):
            assert (ROOT / word).exists()
        if word.startswith("benchmarks."):
            assert (ROOT / f"{word.replace('.', '/')}.py").exists()


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []
