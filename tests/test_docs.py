"""The README and the manual: their examples run, and their links, flags and names exist."""

import inspect
import json
import pkgutil
import re
from functools import cache
from pathlib import Path

import pytest
from helpers import ROOT, python

import vecpg

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
COMMANDS = ["train", "eval", "plot", "export", "sweep"]

CODE_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
VECPG_COMMAND = re.compile(rf"\bvecpg ({'|'.join(COMMANDS)})\b(.*)")


def page_name(page):
    return page.name


def code_blocks(page, language=None):
    blocks = CODE_BLOCK.findall(page.read_text("utf-8"))
    return [code for block_language, code in blocks if language in (None, block_language)]


def code_snippets(page):
    """Each line of the page's code blocks, and each piece of its inline code."""
    lines = "".join(code_blocks(page)).replace("\\\n", " ").splitlines()
    inline = re.findall(r"`([^`]+)`", CODE_BLOCK.sub("", page.read_text("utf-8")))
    return [" ".join(snippet.split()) for snippet in lines + inline]


@cache
def flags_of(command):
    """The flags that a command's help lists, without those that its descriptions only mention."""
    help_text = python("-m", "vecpg", command, "--help", check=True).stdout
    headings = re.findall(r"^  (-.*?)(?:  |$)", help_text, re.MULTILINE)
    return set(FLAG.findall(" ".join(headings)))


@cache
def benchmark_flags():
    sources = (file.read_text("utf-8") for file in (ROOT / "benchmarks").rglob("*.py"))
    return set(re.findall(r'\(\s*"(--[\w-]+)"', "".join(sources)))


def unknown_flags(page):
    """The flags that a page names for vecpg, and that its command line does not take.

    A flag after a vecpg command must belong to that command. A flag without a program must belong
    to any command, or to a benchmark if the page runs one. Other programs' flags are left out.
    """
    flags_of_page = set().union(*map(flags_of, COMMANDS))
    if "-m benchmarks" in page.read_text("utf-8"):
        flags_of_page |= benchmark_flags()
    unknown = set()
    for snippet in code_snippets(page):
        if match := VECPG_COMMAND.search(snippet.replace("scripts/train_vec.py", "vecpg train")):
            command, arguments = match.groups()
            unknown |= set(FLAG.findall(arguments)) - flags_of(command)
        elif snippet.startswith("--"):
            unknown |= set(FLAG.findall(snippet)) - flags_of_page
    return unknown


def unknown_names(page):
    """The page's names of the forms `vecpg.name` and `vecpg.module:name` that do not exist."""
    unknown = set()
    for name in re.findall(r"\bvecpg(?:[.:]\w+)+", page.read_text("utf-8")):
        try:
            pkgutil.resolve_name(name)
        except AttributeError, ImportError:
            unknown.add(name)
    return unknown


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_documented_flag_exists(page):
    assert unknown_flags(page) == set()


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_documented_name_exists(page):
    assert unknown_names(page) == set()


@pytest.mark.parametrize("name", vecpg.__all__)
def test_every_public_signature_can_be_shown(name):
    """Notebooks show them, which evaluates annotations whose names only a type checker has."""
    public = getattr(vecpg, name)
    members = vars(public).items() if isinstance(public, type) else [(name, public)]
    for member_name, member in members:
        member = getattr(member, "__func__", member)  # of a class method
        if inspect.isfunction(member) and (member_name == "__init__" or member_name[0] != "_"):
            positional = member.__code__.co_varnames[: member.__code__.co_argcount]
            assert set(positional) <= inspect.signature(member).parameters.keys()


def test_wrong_flags_and_names_in_a_page_are_found():
    page = Path("page.md")
    page.write_text(
        "`--num-envs 4 --no-such-flag`, `--best`, `--quick` and `vecpg eval run --algo ppo`.\n"
        "```sh\n"
        "torchrun --standalone -m vecpg train --no-norm-obs \\\n"
        "    --after-a-line-break\n"
        "python scripts/train_vec.py --render\n"
        "pip install --upgrade vecpg\n"
        "```\n"
        "`vecpg.train`, `vecpg.fit`, `vecpg.returns.gae`, `vecpg.returns.vtrace`,\n"
        "`vecpg.wrappers:KeepFeatures` and `vecpg.wrappers:DropFeatures`.\n"
    )
    wrong_flags = {"--no-such-flag", "--quick", "--algo", "--after-a-line-break", "--render"}
    wrong_names = {"vecpg.fit", "vecpg.returns.vtrace", "vecpg.wrappers:DropFeatures"}
    assert unknown_flags(page) == wrong_flags
    assert unknown_names(page) == wrong_names


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_name)
def test_every_link_leads_to_a_file_and_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors


@pytest.mark.parametrize("name", ["python.md", "compiled-envs.md"])
def test_the_python_examples_run(name):
    blocks = code_blocks(DOCS / name, "python")
    assert blocks
    exec("\n".join(blocks), {"__name__": "example"})


def test_the_walkthrough_runs():
    pytest.importorskip("onnxruntime")
    env_module, commands, onnx_example = code_blocks(DOCS / "walkthrough.md")
    Path("thermostat.py").write_text(env_module)
    for command in commands.splitlines():
        result = python("-P", "-m", *command.split())
        assert result.returncode == 0, result.stderr
    exec(onnx_example, {})


def test_the_call_for_a_stable_baselines_vec_env_works():
    env_util = pytest.importorskip("stable_baselines3.common.env_util")
    (call,) = (snippet for snippet in code_snippets(DOCS / "envs.md") if "(vec_env" in snippet)
    short_call = call.removesuffix(")") + ", total_timesteps=800, eval_episodes=1, curves=False)"
    vec_env = env_util.make_vec_env("Pendulum-v1", n_envs=2)

    policy = eval(short_call, {"vecpg": vecpg, "vec_env": vec_env})

    summary = json.loads((policy.run_dir / "summary.json").read_text())
    # Each env reaches Pendulum's limit of 200 steps twice.
    assert (summary["episodes_terminated"], summary["episodes_truncated"]) == (0, 4)
