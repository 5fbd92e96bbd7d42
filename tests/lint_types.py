"""What pyright makes of users' code. `make lint` runs this."""

import json
import re
import subprocess
import sys

from tests.helpers import ROOT

MISTAKES = """\
import optx_safe
optx_safe.accumulate(optx_safe.sgd(0.1), 2, reduction="meen")
optx_safe.accumulator("meen")
optx_safe.mixed_precision(optx_safe.sgd(0.1), rounding="stochastc")
optx_safe.sgd(0.1, accumulator_dtype=3.5)
text: str = optx_safe.apply_updates({"w": 1.0}, {"w": 1.0})
"""


def test_mistakes_are_rejected_and_the_manuals_examples_are_not(tmp_path):
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        blocks = re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8"))
        (tmp_path / f"page_{page.stem}.py").write_text("\n".join(blocks), "utf-8")
    # A page may define `step` anew as it goes.
    settings = {"extraPaths": [str(ROOT)], "reportRedeclaration": False}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = {
        (found["file"].rpartition("/")[2], found["range"]["start"]["line"]): found["message"]
        for found in json.loads(output)["generalDiagnostics"]
        if found["severity"] == "error"
    }
    mistakes = {("mistakes.py", line) for line in range(1, 6)}
    assert mistakes <= errors.keys()
    others = [f"{place}: {text}" for place, text in errors.items() if place not in mistakes]
    assert not others, "\n".join(others)
