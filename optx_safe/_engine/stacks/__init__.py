"""Scans over stacked layers."""
