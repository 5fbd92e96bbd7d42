class RefusedError(Exception):
    """An attention cannot run in some way, or would gain nothing. The message says why."""
