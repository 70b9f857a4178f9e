"""The examples of the README and the manual, as they are written."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK_START = "127.0.0.1:8000"


def programs(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The words of each command, indented or fenced, without its comment or its variables."""
    text = re.sub(r"^```python\n.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    start = r"^(?: {4})?(?:[A-Z_]+=\S+ )*((?:halo|python|pytest|make|curl) "
    lines = re.findall(start + r"(?:[^'\n]|'[^']*'|(?<=\\)\n)*)", text, re.MULTILINE)
    return [shlex.split(line.replace("\\\n", ""), comments=True) for line in lines]


def inline_commands(page):
    lines = re.findall(r"`((?:halo|python|pytest) [^`]*)`", page.read_text())
    return [shlex.split(line) for line in lines]


def enter_checkout(folder, monkeypatch):
    """A working folder that has the recipes, and takes whatever an example writes."""
    (folder / "recipes").symlink_to(ROOT / "recipes")
    (folder / "adapters").symlink_to(ROOT / "recipes/adapters")
    monkeypatch.chdir(folder)
