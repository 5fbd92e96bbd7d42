"""`train_step` beside an ordinary step with the same optimizer, given that step's memory."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import optax

import optx_safe
from benchmarks import pages
from benchmarks.h100 import H100Compiler
from benchmarks.plain_classifiers import Mlp, Vit
from benchmarks.plain_llama import LLAMA_3B, LLAMA_8B
from benchmarks.real_cases import Case, ordinary_step, random_like
from benchmarks.timing import ADAMW, Runner, eight_bits, interleaved, peak_bytes, repeat
from examples.llama import Config

_MLP = Mlp((784, 512, 512, 10))
_EXPERTS = Config(32_000, 2048, 1024, 12, 16)
_SMALL = Config(8192, 256, 768, 6, 4)
_SMALL_EXPERTS = Config(8192, 256, 256, 3, 4)
_int8 = functools.partial(eight_bits, residual_dtype="int8")


class Problem(NamedTuple):
    loss: Callable[..., jax.Array]  # As it is written for `train_step`.
    tuned_loss: Callable[..., jax.Array]  # For the ordinary step.
    arguments: tuple[Any, ...]  # The shapes of the parameters, the batch and any others.
    wrapped: Callable[[Any], Any] = lambda tx: tx  # Round AdamW.
    parts: int = 1  # Micro-batches.

    def ours(self, memory: int, placed: Callable[[Any], Any] = lambda x: x) -> tuple[Any, Any]:
        """A plan errs high, so that none may fit. It then takes the least."""
        tx = self.wrapped(ADAMW)
        settings: Any = {"count": self.parts, "max_norm": 1.0, "donate": True}
        step, shapes = (
            functools.partial(optx_safe.train_step, tx, self.loss, **settings),
            self._shapes(tx),
        )
        least = step(memory="least").plan(*placed(shapes)).peak_bytes
        return step(memory=max(memory, least)), shapes

    def ordinary(self) -> tuple[Any, Any]:
        return ordinary_step(self.clipped, self.tuned_loss, self.parts), self._shapes(self.clipped)

    @property
    def clipped(self) -> Any:
        return self.wrapped(optax.chain(optax.clip_by_global_norm(1.0), ADAMW))

    def _shapes(self, tx: Any) -> tuple[Any, ...]:
        params, *inputs = self.arguments
        return params, jax.eval_shape(tx.init, params), *inputs


def _llama(case: Case, wrapped: Callable[[Any], Any], **tuning: Any) -> Problem:
    loss, arguments = case.loss(case.model)
    return Problem(
        loss, case.loss(case.model._replace(**tuning))[0], arguments, wrapped, case.parts
    )


def on_an_h100(compiler: H100Compiler, names: Iterable[str] = ()) -> str:
    llama = functools.partial(
        _llama, wrapped=_int8, is_checkpointed=True, is_chunked=True, attention="cudnn"
    )
    vit = Vit(768, 12, 256, "bfloat16")
    tuned = vit._replace(attention="cudnn").loss
    problems = {
        "Llama 3.1 8B, 1 x 8,192": llama(Case(LLAMA_8B, 1, 8192)),
        "8B with LoRA, 1 x 8,192": llama(Case(LLAMA_8B, 1, 8192, rank=16)),
        "Llama 3.2 3B, 16 x 4,096, `count=16`": llama(
            Case(LLAMA_3B, 16, 4096, 16), wrapped=functools.partial(_int8, grad_dtype="float32")
        ),
        "32 experts, 2.7B, 2 x 4,096": llama(Case(_EXPERTS, 2, 4096, written={"experts": 32})),
        "ViT-B, 256 images": Problem(
            vit.loss, tuned, (vit.shapes(), vit.batch(256)), optx_safe.mixed_precision
        ),
        "MLP, 0.7M, 512 rows": Problem(_MLP.loss, _MLP.loss, (_MLP.shapes(), _MLP.batch(512))),
    }
    rows = []
    for name in names or problems:
        theirs = compiler.figures(*problems[name].ordinary())
        step, shapes = problems[name].ours(theirs.peak, compiler.placed)
        both = compiler.figures(step, shapes), compiler.direct_figures(step, shapes)[0]
        peaks = (f"{one.peak / 1e9:.3g}" for one in (theirs, both[0]))
        ratios = (f"{one.seconds / theirs.seconds:.2f}" for one in both)
        rows.append([name, *peaks, f"{1e3 * theirs.seconds:,.4g}", *ratios])
        print(rows[-1], file=sys.stderr, flush=True)
    return pages.table(["Model", "Ordinary, GB", "`train_step`, GB", *_TIMES], rows)


_TIMES = "Ordinary, ms", "Under `jit`, over that", "Called directly"


def on_a_cpu(names: Iterable[str] = ()) -> str:
    def llama(*case: Any, is_checkpointed: bool = False, **written: Any) -> Problem:
        own = Case(*case, written=written | {"dtype": "float32"})
        return _llama(own, lambda tx: tx, is_checkpointed=is_checkpointed)

    vit = Vit(192, 4, 128, "float32")
    problems = {
        "Llama, 9M, 4 x 256": llama(_SMALL, 4, 256),
        "The same, beside checkpoints": llama(_SMALL, 4, 256, is_checkpointed=True),
        "With 8-bit state, in bfloat16": _llama(Case(_SMALL, 4, 256), _int8),
        "With LoRA": _llama(Case(_SMALL, 4, 256, rank=16), _int8),
        "8 x 128, `count=8`": llama(_SMALL, 8, 128, 8),
        "8 experts, 10M, 4 x 256": llama(_SMALL_EXPERTS, 4, 256, experts=8),
        "ViT, 2M, 32 images": Problem(vit.loss, vit.loss, (vit.shapes(), vit.batch(32))),
        "MLP, 0.7M, 512 rows": Problem(_MLP.loss, _MLP.loss, (_MLP.shapes(), _MLP.batch(512))),
    }
    rows = []
    for name in names or problems:
        problem = problems[name]
        theirs, shapes = problem.ordinary()
        theirs = jax.jit(theirs, donate_argnums=(0, 1)).lower(*shapes).compile()
        peak = peak_bytes(theirs.memory_analysis())
        step, shapes = problem.ours(peak)
        ours = jax.jit(step, donate_argnums=(0, 1)).lower(*shapes).compile()
        runners = {
            "ordinary": _runner(theirs, problem.clipped, problem),
            "jit": _runner(ours, problem.wrapped(ADAMW), problem),
            "direct": _runner(step, problem.wrapped(ADAMW), problem),
        }
        ms = interleaved(runners, rounds=7)
        peaks = (f"{size / 1e6:.0f}" for size in (peak, peak_bytes(ours.memory_analysis())))
        ratios = (f"{ms[way] / ms['ordinary']:.2f}" for way in ("jit", "direct"))
        rows.append([name, *peaks, f"{ms['ordinary']:,.0f}", *ratios])
        print(rows[-1], file=sys.stderr, flush=True)
    table = pages.table(["Model", "Ordinary, MB", "`train_step`, MB", *_TIMES], rows)
    return f"{table}\n\n{pages.machine()}"


def _runner(step: Any, tx: Any, problem: Problem) -> Runner:
    params, *inputs = random_like(problem.arguments)
    calls = 1 if optax.tree.size(params) > 10**6 or len(inputs) > 1 else 10
    return repeat(lambda *own: step(*own[:2], *inputs)[:2], (params, tx.init(params)), None, calls)
