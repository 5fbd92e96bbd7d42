"""The manual's rules for stacks of wrappers, in NumPy float64. It shares no code with the package.

Gradients and updates are dicts of arrays, from which a leaf with a `None` gradient is missing.
"""

import numpy as np


def zeros(grads):
    return {name: np.zeros(2) for name in grads}


class Wrapper:
    """Changes nothing. `tell` is a call that only the windows inside may act on."""

    def __init__(self, inner):
        self.inner, self.has_window = inner, inner.has_window

    def update(self, grads, **call):
        return self.inner.update(grads, **call)

    def tell(self, grads, **call):
        return self.inner.tell(grads, **call)

    def updated(self):
        return self.inner.updated()

    def counters(self):
        return self.inner.counters()


class Momentum:
    has_window = False

    def __init__(self, rate, momentum, clip=None):
        self.rate, self.momentum, self.clip, self.trace = rate, momentum, clip, {}

    def update(self, grads, **_):
        norm = np.sqrt(sum(np.sum(g**2) for g in grads.values()))
        factor = 1 if self.clip is None or norm < self.clip else self.clip / norm
        for name, grad in grads.items():
            past = self.momentum * self.trace.get(name, 0) if self.momentum else 0
            self.trace[name] = factor * grad + past
        return {name: -self.rate * self.trace[name] for name in grads}

    def tell(self, grads, **_):
        return zeros(grads)

    def updated(self):
        return True

    def counters(self):
        return []


class After(Wrapper):
    """A chain of a stage with momentum, and `inner`."""

    def __init__(self, inner, factor, momentum=0.0):
        super().__init__(inner)
        self.stage = Momentum(-factor, momentum)

    def update(self, grads, **call):
        return self.inner.update(self.stage.update(grads), **call)


class Partition:
    def __init__(self, names, inner, other):
        self.names, self.inner, self.other = names, inner, other
        self.has_window = inner.has_window or other.has_window

    def _both(self, method, grads, call):
        mine = {name: grad for name, grad in grads.items() if name in self.names}
        rest = {name: grad for name, grad in grads.items() if name not in self.names}
        return getattr(self.inner, method)(mine, **call) | getattr(self.other, method)(rest, **call)

    def update(self, grads, **call):
        return self._both("update", grads, call)

    def tell(self, grads, **call):
        return self._both("tell", grads, call)

    def updated(self):
        return self.inner.updated() or self.other.updated()

    def counters(self):
        return self.inner.counters() + self.other.counters()


class Window(Wrapper):
    def __init__(self, inner, length, mean):
        super().__init__(inner)
        self.has_window, self.length, self.mean = True, length, mean
        self.entries, self.steps, self.dropped, self.ran = [], 0, 0, False

    def update(self, grads, weight=1.0, flush=False, local_step=None, discard=False):
        if not discard and local_step is not None and local_step < self.steps:
            self.dropped += 1
        elif not discard:
            self.entries.append((weight, grads))
        self.ran = False
        if not flush and len(self.entries) < self.length:
            return zeros(grads)
        names = {name for _, one in self.entries for name in one} | set(grads)
        entries, self.entries = [entry for entry in self.entries if entry[0]], []
        total = sum(weight for weight, _ in entries)
        if not total and not (flush and self.inner.has_window):
            return zeros(grads)
        sums = zeros(names)
        for name in names:
            sums[name] += sum(weight * one[name] for weight, one in entries if name in one)
            sums[name] /= total if self.mean and total else 1
        self.ran, self.steps = True, self.steps + 1
        if total:
            return self.inner.update(sums, weight=total if self.mean else 1, flush=flush)
        updates = self.inner.tell(sums, weight=0, flush=flush)
        self.ran = any(window.ran for window in windows(self.inner))
        return updates

    tell = update

    def updated(self):
        return self.ran and self.inner.updated()

    def counters(self):
        return [len(self.entries), self.steps, self.dropped, *self.inner.counters()]


class Skip(Wrapper):
    """With a `scale`, it is loss scaling that grows after three quiet steps."""

    def __init__(self, inner, scale=None):
        super().__init__(inner)
        self.scale, self.skipped, self.quiet, self.ran = scale, 0, 0, False

    def is_bad(self, grads):
        return not all(np.isfinite(grad).all() for grad in grads.values())

    def update(self, grads, **call):
        grads = {name: grad / (self.scale or 1) for name, grad in grads.items()}
        padding = self.has_window and call.get("weight", 1) == 0
        if call.get("discard") or (padding and self.is_bad(grads)):
            return self.tell(grads, **call)
        if self.is_bad(grads):
            self.skipped, self.quiet = self.skipped + 1, 0
            self.scale = self.scale and self.scale / 2
            return self.tell(grads, **call | {"discard": True})
        self.ran, self.quiet = True, self.quiet + (not padding)
        if self.quiet == 3:
            self.quiet, self.scale = 0, self.scale and self.scale * 2
        return self.inner.update(grads, **call)

    def tell(self, grads, **call):
        updates = self.inner.tell(zeros(grads), **call)
        self.ran = any(window.ran for window in windows(self.inner))
        return updates

    def updated(self):
        return self.ran and self.inner.updated()

    def counters(self):
        return [self.skipped, *self.inner.counters()]


def windows(stage):
    if isinstance(stage, Window):
        return [stage]
    parts = [getattr(stage, name) for name in ("inner", "other") if hasattr(stage, name)]
    return [window for part in parts for window in windows(part)]
