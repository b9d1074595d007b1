"""The docs: the tour's examples run and print what it shows, other commands parse, and links and names are real.

`PYTHONPATH=. python tests/test_docs.py` rewrites the tables of docs/settings.md, and the numbers in the tour's outputs.
Read the diff afterwards: the tour's prose quotes some of them.
"""

import ast
import io
import re
import runpy
import shlex
from contextlib import chdir, redirect_stdout, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args, get_origin, get_type_hints
from unittest import mock
from xml.etree import ElementTree

import pytest
from harness import ROOT, on_ranks

from errors import Parser, flag
from parallel.schedule import simulate
from run.parse import HINTS, load
from run.settings import GROUPS, Settings
from tools.__main__ import VERBS

DOCS, TOUR = ROOT / "docs", ROOT / "docs" / "tour"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
CHAPTERS = sorted(TOUR.glob("[0-9]*.md"))
REWRITE = "PYTHONPATH=. python tests/test_docs.py"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page):
    """(language, text) of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def words(command):
    return shlex.split(command.replace("\\\n", " "), comments=True)


# Links and names


def links(page):
    """(text, file, anchor) of each link or picture within the repository."""
    found = re.findall(r"\[([^][]*)]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [(text, (page.parent / (path or page.name)).resolve(), anchor) for text, path, anchor in found]


def defines(path, dotted_name):
    node = ast.parse(path.read_text())
    for name in dotted_name.split("."):
        node = next((child for child in node.body if getattr(child, "name", None) == name), None)
        if node is None:
            return False
    return True


@each_page
def test_links_lead_somewhere(page):
    for text, target, anchor in links(page):
        assert target.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], anchor
        if target.suffix == ".py" and re.fullmatch(r"`[\w.]+(?<!\.py)`", text):
            assert defines(target, text.strip("`")), f"{target} does not define {text}"


def test_every_page_is_listed_and_every_picture_shown():
    for folder, index in ((DOCS, ROOT / "README.md"), (TOUR, TOUR / "README.md")):
        assert set(folder.glob("*.md")) - {index} <= {target for _, target, _ in links(index)}
    assert set(DOCS.glob("**/images/*")) <= {target for page in PAGES for _, target, _ in links(page)}


def test_each_chapter_leads_to_its_neighbours():
    pages = [TOUR / "README.md", *CHAPTERS, TOUR / "README.md"]
    for before, chapter, after in zip(pages, pages[1:], pages[2:]):
        footer = re.findall(r"]\((.*?)\)", chapter.read_text().splitlines()[-1])
        assert (footer[0], footer[-1]) == (before.name, after.name), chapter.name


@pytest.mark.parametrize(
    ("name", "chunks", "kinds"), [("1f1b", 1, "FB"), ("interleaved", 2, "FB"), ("zero-bubble", 1, "FBW")]
)
def test_the_pipelines_picture_is_the_simulated_schedule(name, chunks, kinds):
    left, unit, row = 76, 20 / chunks, 22  # in pixels
    group = ElementTree.parse(TOUR / "images" / "pipeline.svg").find(f"*[@id='{name}']")
    top = float(group[0].get("y"))
    drawn = [
        ((float(box.get("y")) - top) / row, (float(box.get("x")) + float(box.get("width")) - left) / unit, label.text)
        for box, label in zip(group[::2], group[1::2])
    ]
    ends = simulate(4, chunks, 8, kinds)
    assert sorted(drawn) == sorted((op.chunk % 4, end, str(op.microbatch)) for op, end in ends.items())


# The tour's examples

TIMING = re.compile(r"[\d,.]+ (tok|TFLOP)/s|left +[\d:]+")
DECIMAL = re.compile(r"(\d+\.\d+(?:e[-+]\d+)?)")


def same_word(shown, printed):
    """A decimal may be off by a thousandth of its value, or by 1 in its last place."""
    if not (DECIMAL.fullmatch(shown) and DECIMAL.fullmatch(printed)):
        return shown == printed or {shown, printed} == {"inf", "nan"}  # an overflow may end in either
    last_place = 0 if "e" in shown else 10 ** -len(shown.split(".")[1])
    return float(printed) == pytest.approx(float(shown), rel=1e-3, abs=1.01 * last_place)


def same_line(shown, printed):
    shown, printed = (TIMING.sub("TIMING", line).split() for line in (shown, printed))
    if shown[-1:] == ["..."]:
        shown, printed = shown[:-1], printed[: len(shown) - 1]
    return len(shown) == len(printed) and all(map(same_word, shown, printed))


def same_lines(shown, printed):
    """`...` stands for any lines, or for the rest of one."""
    if not shown:
        return not printed
    if shown[0] == "...":
        return any(same_lines(shown[1:], printed[skipped:]) for skipped in range(len(printed) + 1))
    return bool(printed) and same_line(shown[0], printed[0]) and same_lines(shown[1:], printed[1:])


@pytest.mark.parametrize(
    ("shown", "same"),
    [
        ("a 1.501 | 7 tok/s\nb 2", True),
        ("a 1.500 ...\n...", True),
        ("a 1.510 ...\n...", False),
        ("...\nb 3", False),
        ("b 2", False),
        ("a ...", False),
        ("...\nb 2\n...\na ...", False),
    ],
)
def test_outputs_may_differ_only_by_rounding_timing_and_what_is_left_out(shown, same):
    assert same_lines(shown.splitlines(), ["a  1.500 | 1,234 tok/s", "b 2"]) == same


def run_here(example):
    """Do what the interpreter would, without the seconds that a new one takes to import torch."""
    folder, language, code = example
    with chdir(folder), redirect_stdout(io.StringIO()) as output:
        if language == "python":
            exec(code, {})
            return output.getvalue()
        match words(code):
            case ["python", "-m", module, *arguments]:
                with mock.patch("sys.argv", [module, *arguments]):
                    runpy.run_path(str(ROOT / module / "__main__.py"), run_name="__main__")
            case ["python", script, *arguments]:
                with mock.patch("sys.argv", [script, *arguments]):
                    runpy.run_path(script, run_name="__main__")
    return output.getvalue()


def output_of(folder, language, code):
    """Where train.py would start ranks itself, they are forked for it, and each is given the command."""
    if devices := re.search(r"train\.py .*--devices (\d+)", code, re.DOTALL):
        (outputs,) = on_ranks(int(devices[1]), run_here, [(folder, language, code)])
        return "".join(outputs)
    return run_here((folder, language, code))


def stale_examples(chapter):
    """(code, shown, printed) of each example that does not print what the page shows."""
    found = blocks(chapter)
    assert found
    with TemporaryDirectory() as folder:
        for name in ("train.py", "docs", "LICENSE"):
            Path(folder, name).symlink_to(ROOT / name)
        for (language, code), (kind, shown) in zip(found[::2], found[1::2], strict=True):
            assert language in ("sh", "python") and kind == "text", "each example is followed by its output"
            printed = output_of(folder, language, code)
            if not same_lines(shown.splitlines(), printed.splitlines()):
                yield code, shown, printed


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda page: page.name)
def test_the_tours_examples_print_what_it_shows(chapter):
    stale = [f"{code}\nnow prints\n\n{printed}" for code, _, printed in stale_examples(chapter)]
    assert not stale, "\n".join([*stale, f"If that is right, run: {REWRITE}"])


def with_new_numbers(shown, printed):
    """Each whole line gives way to the next printed one that has the same words between its numbers."""

    def form(line):
        return re.sub(r"\d[\d.,]*", "0", line).split()

    lines, remaining = [], iter(printed.splitlines())
    for line in shown.splitlines():
        alike = (new for new in remaining if form(new) == form(line))
        lines.append(line if line.endswith("...") else next(alike, line))
    return "\n".join(lines) + "\n"


# Commands that need GPUs or a user's files

COMMAND = re.compile(rf"(?:train\.py|(?:plait|-m tools) ({'|'.join(VERBS)}))((?: (?:\\\n|.)*)?)$", re.MULTILINE)
OTHER_PROGRAMS_FLAGS = {
    *("--nproc-per-node", "--nnodes", "--rdzv-backend", "--rdzv-endpoint"),  # torchrun
    *("--nodes", "--ntasks-per-node", "--gpus-per-node", "--time", "--requeue"),  # sbatch
    *("--capture-range", "--capture-range-end", "--logdir"),  # nsys, tensorboard
}


@cache
def parser_of(verb):
    module, function = VERBS[verb]
    with mock.patch.object(Parser, "print_help", autospec=True) as print_help, suppress(SystemExit):
        getattr(import_module(module), function)(["--help"])
    return print_help.call_args.args[0]


@each_page
def test_commands_parse(page):
    scripts = "".join(text for language, text in blocks(page) if language == "sh")
    indented = "".join(re.findall(r"^    plait .*\n", page.read_text(), re.MULTILINE))
    for verb, arguments in COMMAND.findall(scripts + indented):
        verb, flags = verb or "train", words(arguments)
        parsed = vars(parser_of(verb).parse_intermixed_args(flags))
        given = {name: x for name, x in parsed.items() if name in ("config", "model_size", *HINTS) and x is not None}
        with chdir(ROOT):
            load(given | {"ckpt_dir": None, "resume_from_path": None})  # those would be opened


@each_page
def test_flags_presets_and_files_exist(page):
    text = page.read_text()
    known = {name for verb in VERBS for name in parser_of(verb)._option_string_actions} | OTHER_PROGRAMS_FLAGS
    for script in (ROOT / "benchmarks").glob("*.py"):
        known |= set(re.findall(r'"(--[\w-]+)"', script.read_text()))
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z\d-]*+(?![A-Z])", text)) - known == set()
    for preset in re.findall(r"--model-size ([a-z\d][\w-]*)", text):
        load({"model_size": preset})
    folders = "|".join(path.name for path in ROOT.glob("[a-z]*") if path.is_dir())
    for path in re.findall(rf"(?<![\w/])(?:{folders})/[\w/-]+\.(?:py|yaml|md)\b", text):
        assert (ROOT / path).exists(), path
    for module in re.findall(r"-m benchmarks\.(\w+)", text):
        assert (ROOT / "benchmarks" / f"{module}.py").exists(), module


# The tables of settings

TABLES_FOLLOW = f"<!-- The rest is written from the dataclasses by: {REWRITE} -->\n"


def setting_row(name, annotated):
    hint, meaning = get_args(annotated)
    default = getattr(Settings, name)
    if isinstance(default, bool):
        default = "on" if default else "off"
    for kind in (hint, *get_args(hint)):
        if get_origin(kind) is Literal:
            meaning += ". One of " + ", ".join(f"`{choice}`" for choice in get_args(kind))
    meaning = re.sub(r"[|*<~]", r"\\\g<0>", meaning)
    return f"| `{flag(name)}` | {'' if default is None else f'`{default}`'} | {meaning} |\n"


def settings_page():
    page = (DOCS / "settings.md").read_text().split(TABLES_FOLLOW)[0] + TABLES_FOLLOW
    for title, group in GROUPS.items():
        page += f"\n## {title.capitalize()}\n\n| Setting | Default | Meaning |\n|---|---|---|\n"
        page += "".join(setting_row(*item) for item in get_type_hints(group, include_extras=True).items())
    return page


def test_the_settings_page_is_the_dataclasses():
    assert (DOCS / "settings.md").read_text() == settings_page(), f"run: {REWRITE}"


if __name__ == "__main__":
    (DOCS / "settings.md").write_text(settings_page())
    for chapter in CHAPTERS:
        for _, shown, printed in stale_examples(chapter):
            chapter.write_text(chapter.read_text().replace(shown, with_new_numbers(shown, printed)))
