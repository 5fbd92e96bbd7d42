import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests import models
from tests.helpers import assert_close
from tests.numerics import two_hosts_worker


@pytest.mark.slow
def test_two_processes_match_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [sys.executable, two_hosts_worker.__file__, str(port)]
    workers = [subprocess.Popen([*command, i], stdout=subprocess.PIPE, env=env) for i in "01"]
    try:
        outputs = [worker.communicate(timeout=240)[0].decode() for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    assert [worker.returncode for worker in workers] == [0, 0]
    first, second = (json.loads(out.split("result ")[1].splitlines()[0]) for out in outputs)
    assert first == second  # Their programs too, although each process hashes in its own way.
    alone = two_hosts_worker.run() | two_hosts_worker.train()
    assert_close(first | {"program": 0}, alone | {"program": 0})

    grads, weights = (
        np.delete(x, 1, 0) for x in (two_hosts_worker.GRADS, two_hosts_worker.WEIGHTS)
    )
    means = models.windows(grads.reshape(16, 3), weights.ravel(), [False] * 16, 8, True)
    assert_close(np.array(first["w"]), models.adadelta(np.zeros(3), means))
    assert first["skipped"] == 1
