"""Runs one Markdown page as a reader would: `python` blocks as code, `pycon` blocks as doctests."""

import doctest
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
    return runner.failures


if __name__ == "__main__":
    sys.exit(run(Path(sys.argv[1])))
