"""Runs one Markdown page as a reader would: `python` blocks as code, `pycon` blocks as doctests."""

import doctest
import itertools
import re
import sys
from pathlib import Path


def run(page):
    names, runner = {"__name__": "__main__"}, doctest.DocTestRunner()
    for kind, code in re.findall(r"(?ms)^```(python|pycon)\n(.*?)^```", page.read_text("utf-8")):
        if kind == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            # A page shows an empty line of output as it is; doctest wants a marker.
            code = code.replace("\n\n", "\n<BLANKLINE>\n")
            test = doctest.DocTestParser().get_doctest(code, names, page.name, page.name, 0)
            runner.run(test, clear_globs=False)
            names = test.globs
    for name, test in list(names.items()):
        if name.startswith("test_"):  # A page that shows tests must pass them.
            marks = getattr(test, "pytestmark", ())
            for arguments in itertools.product(*(mark.args[1] for mark in marks)):
                test(*arguments)
    return runner.failures


if __name__ == "__main__":
    sys.exit(run(Path(sys.argv[1])))
