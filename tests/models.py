"""The textbook algorithms in NumPy float64. They share no code with the package."""

import numpy as np


def adadelta(p, grads, lr=1.0, rho=0.9, eps=1e-6, decay=0.0):
    p = np.asarray(p, np.float64)
    a = u = np.zeros_like(p)
    for g in np.asarray(grads, np.float64):
        g = g + decay * p
        a = rho * a + (1 - rho) * g * g
        d = g * np.sqrt(u + eps) / np.sqrt(a + eps)
        u = rho * u + (1 - rho) * d * d
        p = p - lr * d
    return p


def sgd(p, grads, lr, momentum=0.0, nesterov=False, dampening=0.0, decay=0.0):
    p, v = np.asarray(p, np.float64), None
    for g in np.asarray(grads, np.float64):
        g = g + decay * p
        if momentum:
            v = g if v is None else momentum * v + (1 - dampening) * g
            g = g + momentum * v if nesterov else v
        p = p - lr * g
    return p


def windows(grads, weights, flushes, k, mean):
    """The reduced gradient of each window that has any weight."""
    closed, window = [], []
    for g, w, flush in zip(np.asarray(grads, np.float64), weights, flushes, strict=True):
        window.append((w, g))
        if flush or len(window) == k:
            if total := sum(w for w, _ in window):
                closed.append(sum(w * g for w, g in window) / (total if mean else 1))
            window = []
    return closed
