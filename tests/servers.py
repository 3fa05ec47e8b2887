"""MLflow's own servers and PostgreSQL, on loopback, for the length of a test."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests

PASSWORD = "s3cret-pass"
ADMIN_PASSWORD = "made-up-admin-pass"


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


def tracking_server(uri, *options):
    return mlflow_process("server", "--backend-store-uri", uri, *options, health="/health")


def sign_in_server(uri, folder, *options):
    """Its administrator is `admin`, with ADMIN_PASSWORD. Other users may only read."""
    settings = {
        "default_permission": "READ",
        "database_uri": f"sqlite:///{folder}/users.db",
        "admin_username": "admin",
        "admin_password": ADMIN_PASSWORD,
        "auth_cache_ttl_seconds": 600,  # or each request hashes the password again
    }
    Path(folder, "auth.ini").write_text("[mlflow]\n" + "".join(f"{key} = {own}\n" for key, own in settings.items()))
    return mlflow_process(
        *("server", "--app-name", "basic-auth", "--backend-store-uri", uri, *options),
        health="/health",
        MLFLOW_AUTH_CONFIG_PATH=f"{folder}/auth.ini",
        MLFLOW_FLASK_SERVER_SECRET_KEY="for-this-test",
    )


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


@contextmanager
def postgresql():
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()

        def run(program, *args):
            command = [Path(found).resolve().with_name(program), "-D", f"{folder}/data", *args]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "tuner", "-A", "scram-sha-256", "--pwfile", f"{folder}/password", "--no-sync")
        run("pg_ctl", "-w", "-l", f"{folder}/log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}", "start")
        try:
            yield f"postgresql+psycopg://tuner:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")
