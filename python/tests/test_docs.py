"""The examples and links on every page. //tests/docs has the C++ ones.

"<!-- not run: WHY -->" on the line above a block leaves it out.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from test_transformers import TINY, tiny, tokenizer

import moekit

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n)? *```(\w*)\n(.*?)^ *```$", re.S | re.M)
CONFIG = {"d_model": 32, "router": {"top_k": 2}, "experts": {"count": 8, "hidden": 16}}


def blocks(page, language):
    found = BLOCK.findall(page.read_text())
    return [textwrap.dedent(code) for skip, name, code in found if name == language and not skip]


def each_page(examples_of):
    pages = [page for page in PAGES if examples_of(page)]
    assert pages
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with small stand-ins for the files that the pages name."""
    monkeypatch.chdir(tmp_path)
    granite = tiny("granitemoe", num_hidden_layers=4)
    # A local folder comes before the Hub's model of that name.
    granite.save_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    tokenizer().save_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    granite.save_pretrained("granite")
    for name in ("Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B"):
        tiny("qwen3_moe", num_hidden_layers=4).save_pretrained(name)
    save_file({"input": torch.randn(5, TINY["hidden_size"])}, "hidden.safetensors")
    shutil.copy(ROOT / "README.md", "book.txt")
    for name in ("mine.json", "layer.json"):
        Path(name).write_text(json.dumps(CONFIG))


@each_page(lambda page: blocks(page, "python"))
def test_python(page, folder):
    scope = {}
    for code in blocks(page, "python"):
        exec(code, scope)


def commands(page):
    """The lines that call `moe` or write a file for it. Others install or build something."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    lines = [re.sub(r"^\./bazelw run (\S+ )*?//tools:moe --", "moe", line) for line in lines]
    return [line for line in lines if line.startswith(("moe ", "echo "))]


def shortened(command):
    """A hundredth of the training, and the least timing."""
    command = command.partition(" #")[0]
    if "--steps" in command:
        return re.sub(r"(?<=--steps )\d+", lambda steps: str(int(steps[0]) // 100 + 1), command)
    command = re.sub(r"^moe (train|compare)", r"\g<0> --steps 5", command)
    return re.sub(r"^moe bench", r"\g<0> --seconds 0", command)


@each_page(commands)
def test_commands(page, folder, plugin):
    shutil.copy(plugin, "flawed.so")  # It registers a router of that name.
    for command in commands(page):
        command = shortened(command).replace("my_router", "flawed")
        script = f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH; {command}"
        result = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
        assert result.returncode == 0, f"{command}\n{result.stderr}"


@each_page(lambda page: blocks(page, "json"))
def test_json(page):
    for code in blocks(page, "json"):
        if code.startswith("{"):
            example = json.loads(code)
        else:  # Some members of an object.
            example = json.loads("{" + code.strip().rstrip(",") + "}")
        if example.keys() & {"d_model", "router", "experts", "backend"}:
            assert moekit.MoELayer(CONFIG | example).total_parameters > 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page(lambda page: True)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
