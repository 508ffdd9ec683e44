"""Real servers as child processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

BIN = Path(sys.executable).parent
LEASES_ON_DISK = "prefect.server.concurrency.lease_storage.filesystem"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found


class Process:
    """A command in a process group of its own, so that stopping it takes its children too."""

    def __init__(self, command, folder, **env):
        self.command, self.folder, self.env = [str(part) for part in command], Path(folder), env
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / "output.log"

    def start(self):
        with self.log.open("a") as log:
            self.child = subprocess.Popen(
                self.command,
                cwd=self.folder,
                env={**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", **self.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A shell starts its background jobs with Ctrl-C ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        return self

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Server(Process):
    health = "/health"

    def start(self):
        super().start()
        wait_for(self._answers, self.command[0])
        return self

    def _answers(self):
        assert self.child.poll() is None, self.log.read_text()
        with suppress(OSError), urllib.request.urlopen(self.url + self.health, timeout=5):
            return True


class Mlflow(Server):
    def __init__(self, folder, *options, artifacts=None, **env):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.artifacts = artifacts or Path(folder, "artifacts")
        store = ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
        address = ["--host", "127.0.0.1", "--port", self.port, "--workers", "1"]
        command = [BIN / "mlflow", "server", *store, "--artifacts-destination", self.artifacts]
        super().__init__([*command, *address, *options], folder, **env)


class Prefect(Server):
    def __init__(self, folder):
        self.port = port = free_port()
        self.url = f"http://127.0.0.1:{port}/api"
        super().__init__(
            [BIN / "prefect", "server", "start", "--host", "127.0.0.1", "--port", port],
            folder,
            PREFECT_HOME=str(folder),
            PREFECT_API_URL=self.url,
            PREFECT_SERVER_UI_ENABLED="false",
            PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE=LEASES_ON_DISK,
            PREFECT_SERVER_DATABASE_TIMEOUT="60",
            PREFECT_SERVER_SERVICES_REPOSSESSOR_LOOP_SECONDS="2",
            # Its writes to SQLite collide with most requests for a lock, which then wait 2 s.
            PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_ENABLED="false",
        )


@contextmanager
def s3_client(folder):
    """SeaweedFS with the bucket `team`, and the accounts `admin` and `reader`, who may not list."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    accounts = {"admin": ["Admin", "Read", "Write", "List"], "reader": ["Read"]}
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": name}], "actions": actions}
        for name, actions in accounts.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    command = "weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false".split()
    command += "-s3 -s3.config=s3.json -s3.port.iceberg=0 -master.volumeSizeLimitMB=64".split()
    command += ["-volume.max=0", *(f"-{name}={port}" for name, port in ports.items())]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    client = boto3.client(
        "s3", endpoint_url=url, aws_access_key_id="admin", aws_secret_access_key="admin"
    )

    def has_bucket():
        with suppress(BotoCoreError, ClientError):
            return client.create_bucket(Bucket="team")

    with Process(command, folder):
        wait_for(has_bucket, "SeaweedFS")
        yield client
