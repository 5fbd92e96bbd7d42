import doctest
import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import optx_safe
from benchmarks import headlines
from optx_safe.testing import check_transformation
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = [getattr(optx_safe, name) for name in optx_safe.__all__]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```py" in page.read_text("utf-8")],
    ids=lambda page: page.name,
)
@pytest.mark.slow
def test_code_blocks(page, tmp_path):
    command = [sys.executable, ROOT / "tests/run_page.py", page]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("function", [*filter(inspect.isfunction, PUBLIC), check_transformation])
def test_docstring_examples(function):
    names = {"jax": jax, "jnp": jnp, "optax": optax, "optx_safe": optx_safe}
    test = doctest.DocTestParser().get_doctest(function.__doc__, names, function.__name__, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert result.attempted and not result.failed


def test_the_reference_lists_every_public_name():
    listed = (ROOT / "docs/api.md").read_text("utf-8").split()
    assert {f"optx_safe.{name}" for name in optx_safe.__all__} <= set(listed)


@pytest.mark.parametrize("name", ["memory", "comparison", "speed"])
def test_the_readmes_figures_are_those_of_the_manual(name):
    assert getattr(headlines, name)() in PAGES[0].read_text("utf-8")
