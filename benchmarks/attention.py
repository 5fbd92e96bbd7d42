"""A decoder with attention written by hand: really run on a CPU, and by the clock for an H100."""

from benchmarks import pages
from benchmarks.h100 import H100Compiler
from benchmarks.plain_llama import LLAMA_3B
from benchmarks.real_cases import CLIPPED_INT8, HAND_TUNED, INT8, Case, started
from benchmarks.timing import interleaved, repeat
from examples.llama import Config

_DECODER = Config(2048, 256, 768, 2, 4, 2, tie_word_embeddings=True)
_MASKS = {"Causal": {}, "A window of 512": {"window": 512}, "Packed": {"is_packed": True}}


def on_a_cpu() -> str:
    rows = []
    for mask, count, tokens in [*((mask, 1, 4096) for mask in _MASKS), ("Causal", 1, 1024)]:
        case = Case(_DECODER, count, tokens, written={"attention": "by hand", **_MASKS[mask]})
        steps = {
            "ordinary": started(*case.checkpointed(), CLIPPED_INT8),
            "ours": started(*case.ours(), INT8),
            "as written": started(*case.ours(attention=False), INT8),
        }
        ms = interleaved({name: repeat(*own, calls=1) for name, own in steps.items()}, rounds=2)
        ratios = [f"{ms[name] / ms['ordinary']:.2f}" for name in ("ours", "as written")]
        rows.append([f"{mask}, {count} x {tokens:,}", f"{ms['ordinary'] / 1e3:.1f}", *ratios])
    header = "Mask, rows x tokens", "The ordinary step, s", "`train_step`", "With `attention=False`"
    return f"{pages.table(header, rows)}\n\n{pages.machine()}"


def on_an_h100(compiler: H100Compiler) -> str:
    rows = []
    for mask, fields in _MASKS.items():
        cases = [
            Case(LLAMA_3B, 2, 4096, written={"attention": kind, **fields})
            for kind in ("by hand", "cudnn")
        ]
        steps = cases[0].ours(), cases[1].ours(), cases[1].hand_tuned()
        rows.append([mask, *(str(compiler.figures(*step)) for step in steps)])
    header = "Mask", "`train_step`, by hand", "`train_step`, calling cuDNN", HAND_TUNED
    return pages.table(header, rows)
