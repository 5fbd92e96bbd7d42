"""Adadelta and SGD."""
