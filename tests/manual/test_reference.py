"""What the manual says of names, options and defaults is what the code has."""

import ast
import inspect
import re
import subprocess
import sys
import tomllib
from functools import cache
from importlib import import_module

import lightning as L
import pytest

import lightning_llm
from lightning_llm.cli import COMMANDS
from tests.manual.pages import PAGES, ROOT, anchors, code_in, links, name_of, prose, tables
from tests.manual.signatures import current

each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)
interface = cache(current)
WORDS = {"on": True, "off": False, "none": None}
CLASSES = [name for name in lightning_llm.__all__ if name.endswith("Module")]


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in (link for link in links(page) if "://" not in link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target) or target.parent.name == "reference", link


@each_page
def test_every_file_of_the_project_that_is_named_exists(page):
    for name in re.findall(r"(?<![\w/])(?:configs|tests|notebooks|examples)/[\w/.*-]*[\w/]", page.read_text()):
        # `init` writes those that begin with my_.
        assert list(ROOT.glob(name.rstrip("/"))) or name.startswith("configs/my_"), name


@each_page
def test_no_command_hides_from_the_tests_in_an_indented_block(page):
    assert not re.findall(r"^ {4}(?:lightning-llm|make|pip|import|from) .*", prose(page), re.MULTILINE)


def test_the_readme_lists_every_page_and_notebook_and_the_introduction_every_extra():
    readme, *pages = (page for page in PAGES if page.parent.name != "reference")
    assert {*pages, *ROOT.glob("notebooks/*.ipynb")} <= {ROOT / link for link in links(readme)}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras.keys() - {"dev"} <= set(code_in(prose(ROOT / "docs" / "index.md")))


def stated(cell, count):
    """The defaults that a cell gives as values rather than in words, by the place of their option in the row."""
    parts = cell.split(", ") if count > 1 else [cell]
    parts = parts * count if len(parts) == 1 else parts
    for number, part in enumerate(parts if len(parts) == count else ()):
        if part in WORDS:
            yield number, WORDS[part]
        elif re.fullmatch(r"\d[\d,.]*(e-\d+)?", part):
            yield number, float(part.replace(",", ""))
        elif re.fullmatch(r"`[^`]+`", part):
            yield number, tuple(ast.literal_eval(part[1:-1])) if part[1] == "[" else part[1:-1]


@each_page
def test_a_table_of_options_has_the_names_and_defaults_of_the_signature_in_its_heading(page):
    for heading, rows in tables(page):
        owners = code_in(heading[0])
        if owners == ["LoraConfig"]:
            assert {code_in(row[0])[0] for row in rows} <= parameters(import_module("peft").LoraConfig)
            continue
        assert "Default" not in heading or (owners and set(owners) <= interface().keys()), heading
        for owner, row in ((owner, row) for owner in owners if owner in interface() for row in rows):
            options, names = interface()[owner], code_in(row[0])
            assert names, row
            assert set(names) <= options.keys(), owner
            for number, value in stated(row[1], len(names)) if heading[1] == "Default" else ():
                default = options[names[number]].partition(", ")[2]
                # None stands for a value that is worked out later, which is the one that the manual gives.
                assert default in ("None", "varies") or ast.literal_eval(default) == value, (owner, names[number])


@pytest.mark.slow
def test_the_site_builds_and_its_reference_explains_every_public_name_option_and_flag(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--quiet", f"--site-dir={tmp_path}"]
    subprocess.run(build, cwd=ROOT, check=True, timeout=250)
    pages = "".join(page.read_text() for page in (tmp_path / "reference").glob("*.html"))
    # An option with its description, a flag in a table, or a heading.
    named = set(re.findall(r'(?:<b><code>|<code>(?=--)| id="(?:lightning_llm\.)?)([\w-]+)', pages))
    classes = {name: options for name, options in interface().items() if name[0].isupper() and "." not in name}
    commands = [options for name, options in interface().items() if name.startswith("lightning-llm")]
    wanted = {*lightning_llm.__all__, *COMMANDS, *(option for options in classes.values() for option in options)}
    wanted |= {flag for flags in commands for flag in flags if flag.startswith("--")}
    assert wanted - named - {"--trainer"} == set()


def parameters(function):
    return set(inspect.signature(function).parameters)


def flags_of(task):
    """Of all tasks, if it is empty."""
    found = {flag.removeprefix("--") for flag in interface()["lightning-llm fit"]}
    found |= {f"trainer.{name}" for name in parameters(L.Trainer)}
    for name in (name for name in CLASSES if name.startswith(task)):
        found |= {f"{'data' if 'Data' in name else 'model'}.{option}" for option in interface()[name]}
    return found


def lhotse_has(path):
    """An attribute at any depth, or an argument of one."""
    import_module("lhotse.dataset")
    *owners, last = path.split(".")
    owner = import_module("lhotse")
    for name in owners:
        owner = getattr(owner, name)
    return hasattr(owner, last) or last in parameters(owner)


@pytest.mark.slow
def test_the_names_of_other_libraries_are_theirs_and_their_counterparts_ours():
    found = list(tables(ROOT / "docs" / "migrating.md"))
    assert len(found) >= 5
    for heading, rows in found:
        theirs, ours = ({name for row in rows for name in code_in(row[column])} for column in (0, 1))
        if heading[0] == "llm_trainer":
            task = ""
        elif heading[0] == "`lhotse`":
            task = "ASR"
            assert [path for path in theirs if not lhotse_has(path)] == []
        else:
            config, trainer = code_in(heading[0])
            task, trl = config.removesuffix("Config"), import_module("trl")
            assert theirs - parameters(getattr(trl, config)) - parameters(getattr(trl, trainer)) == set()
        assert ours - flags_of(task) == set()
