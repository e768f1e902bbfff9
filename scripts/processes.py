"""Several JAX processes on this machine's CPU, standing in for the hosts of a real job."""

import os
import socket
import subprocess
import time
from collections.abc import Sequence

_PLACE = "GRAINMIX_LOCAL_PROCESS"


def launch(command: Sequence[str], count: int) -> int:
    """Runs `count` copies of `command`, each of which calls `join`. If one fails, all are ended."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    places = ({_PLACE: f"{index} {count} {port}", "JAX_PLATFORMS": "cpu"} for index in range(count))
    processes = [subprocess.Popen(command, env=os.environ | place) for place in places]
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.1)
        return int(any(codes))
    finally:
        for process in processes:
            process.kill()
            process.wait()


def join(devices: int = 1) -> bool:
    """Connects to the other copies, with so many devices each. False if `launch` made none."""
    if _PLACE not in os.environ:
        return False
    import jax

    index, count, port = map(int, os.environ[_PLACE].split())
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        coordinator_address=f"127.0.0.1:{port}",
        coordinator_bind_address=f"127.0.0.1:{port}",
        num_processes=count,
        process_id=index,
        cluster_detection_method="deactivate",
    )
    return True
