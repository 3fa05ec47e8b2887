"""MLflow's own servers, on loopback, for the length of a test."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests


@contextmanager
def mlflow_process(*args, health, python=sys.executable, **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment |= {
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    command = [python, "-m", "mlflow", *args, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, env=os.environ | environment, stdout=log, stderr=log, start_new_session=True
        )

        def stop():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

        try:
            url = f"http://127.0.0.1:{port}"
            for _ in range(400):
                with suppress(requests.ConnectionError):
                    if process.poll() is not None or requests.get(url + health, timeout=60).ok:
                        break
                time.sleep(0.3)
            log.seek(0)
            assert process.poll() is None, log.read()
            yield url, stop
        finally:
            stop()


def tracking_server(uri):
    return mlflow_process("server", "--backend-store-uri", uri, health="/health")


def model_server(model_uri, tracking_uri, python=sys.executable):
    return mlflow_process(
        "models",
        "serve",
        "-m",
        model_uri,
        "--env-manager",
        "local",
        health="/ping",
        python=python,
        MLFLOW_TRACKING_URI=tracking_uri,
    )
