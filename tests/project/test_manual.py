"""What the manual names exists: pages, headings, commands, flags, make targets and extras."""

import contextlib
import functools
import io
import re
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest
import tomllib

from despina.cli import flags, main

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9](?![\w*-])")


def tracked(*patterns):
    listing = subprocess.check_output(["git", "ls-files", "-z", "--", *patterns], cwd=ROOT, text=True)
    return listing.split("\0")[:-1]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def prose(name):
    return FENCE.sub("", read(name))


def commands(name):
    """The lines of a page's shell blocks, without their comments, and its spans of code."""
    shell = "".join(text for language, text in FENCE.findall(read(name)) if language == "sh").replace("\\\n", " ")
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(name))]
    return [re.sub(r"(^|\s)#.*", "", line).strip() for line in shell.splitlines()] + spans


def links(name):
    """Each link within the source tree, as a path and a heading."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(name)):
        if not re.match(r"\w+:", target):
            path, _, anchor = unquote(target).partition("#")
            yield ((ROOT / name).parent / path).resolve() if path else (ROOT / name).resolve(), anchor


def anchors(name):
    headings = re.findall(r"^#+ (.*)", prose(name), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@functools.cache
def usage(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return printed.getvalue()


def despina_commands():
    return [*re.findall(r"^  ([\w-]+) ", usage(), re.MULTILINE), "ray"]


def takes(command, flag):
    if command == "ray":
        # It is installed in an environment of its own, so its source stands in for its help.
        return takes("serve", flag) or flag in flags_in("extensions/ray/src/*.py")
    if flag == "--help" or flag in FLAG.findall(usage(command)):
        return True
    # `check` and `tune` pass flags on to the server, whose help leaves out Triton's ignored, refused and older ones.
    names = {*flags.setting_fields(flags.load_plugins()), *flags.IGNORED, *flags._ALIASES}
    return command in ("serve", "check", "tune") and flag[2:].replace("-", "_") in names


@functools.cache
def flags_in(*patterns):
    """Those that these files take, or give to other programs."""
    found = {flag for name in tracked(*patterns) for flag in FLAG.findall(read(name))}
    return found | {f"--no-{flag[2:]}" for flag in found}


each_page = pytest.mark.parametrize("page", tracked("*.md"))


@each_page
def test_links_lead_to_files_and_headings(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in links(page) if anchor and anchor not in anchors(path)] == []


def test_the_index_lists_every_page_of_the_manual():
    listed = {path for path, _ in links("docs/README.md")}
    assert [page for page in tracked("docs/*.md", ":!docs/README.md") if (ROOT / page).resolve() not in listed] == []


# The example's commands and flags exist only where it is installed, and test_plugin_example.py runs them there.
@pytest.mark.parametrize("page", tracked("*.md", ":!examples/plugin"))
def test_commands_take_the_flags_that_they_are_given(page):
    unknown = []
    for line in commands(page):
        if called := re.search(r"(?:^|=\S+ |bin/)despina ([a-z][a-z-]*)\b([^|&;]*)", line):
            assert called[1] in despina_commands(), line
            unknown += [flag for flag in FLAG.findall(called[2]) if not takes(called[1], flag)]
        elif line.startswith("--"):
            named = set(FLAG.findall(line)) - flags_in("examples/*.py", "benchmarks/*.py")
            unknown += [flag for flag in named if not any(takes(command, flag) for command in despina_commands())]
    assert unknown == []


@each_page
def test_make_targets_and_extras_exist(page):
    targets = re.findall(r"^([\w-]+):", "\n".join(map(read, tracked("Makefile", "*.mk"))), re.MULTILINE)
    for line in commands(page):
        if called := re.match(r"make ([a-z][\w-]*)", line):
            assert called[1] in targets, line
        for folder, extras in re.findall(r"'(\.[\w/]*)\[([\w,]+)\]'", line) if "pip install" in line else ():
            offered = tomllib.loads(read(f"{folder}/pyproject.toml"))["project"]["optional-dependencies"]
            assert set(extras.split(",")) <= offered.keys(), line
