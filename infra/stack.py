"""The team stack as plain processes on loopback, until Ctrl-C: python infra/stack.py FOLDER

Needs PostgreSQL's programs, SeaweedFS's `weed` on the PATH, boto3 and psycopg2. The folder keeps
the data and the generated passwords; `source FOLDER/env` points a shell at the stack.
"""

import argparse
import glob
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

HOST = "127.0.0.1"
START_SECONDS = 180
# PostgreSQL refuses to run as root.
AS_POSTGRES = {"user": "postgres"} if os.geteuid() == 0 else {}
WEED_PORTS = [
    f"{p}.port{kind}" for p in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]
NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def program(name):
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    places = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], *debian])
    if found := shutil.which(name, path=places):
        return found
    sys.exit(f"{name} is not installed. docs/operations.md says what the stack needs.")


def free_ports(*names):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((HOST, 0))) for _ in names]
        return {name: own.getsockname()[1] for name, own in zip(names, sockets, strict=True)}


def write_private(path, text):
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)


def succeeds(*command, **options):
    return subprocess.run(command, capture_output=True, **options).returncode == 0


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True


class Stack:
    def __init__(self, folder, cleanup):
        self.folder, self.cleanup, self.children = folder, cleanup, {}
        if not (saved := folder / "settings.json").exists():
            keys = {name: secrets.token_hex(16) for name in ("password", "access", "secret")}
            ports = free_ports("postgres", "mlflow", "prefect", *WEED_PORTS)
            write_private(saved, json.dumps(keys | {"ports": ports}))
        self.settings = json.loads(saved.read_text())
        self.ports = self.settings["ports"]
        self.variables = {
            "MLFLOW_TRACKING_URI": f"http://{HOST}:{self.ports['mlflow']}",
            "PREFECT_API_URL": f"http://{HOST}:{self.ports['prefect']}/api",
            "MLFLOW_S3_ENDPOINT_URL": f"http://{HOST}:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": self.settings["access"],
            "AWS_SECRET_ACCESS_KEY": self.settings["secret"],
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env = os.environ | self.variables | NO_TELEMETRY | {"PATH": path}

    def spawn(self, name, *command, user=None, stop=signal.SIGTERM, **env):
        (own := self.folder / name).mkdir(exist_ok=True)
        with (self.folder / f"{name}.log").open("a") as log:
            child = self.children[name] = subprocess.Popen(
                [program(command[0]), *map(str, command[1:])],
                cwd=own,
                env=self.env | {"PREFECT_HOME": str(own)} | env,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                user=user,
            )
        self.cleanup.callback(self._stop, child, stop)

    def _stop(self, child, first):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            child.send_signal(first)
            child.wait(5)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)

    def check_alive(self):
        for name, child in self.children.items():
            if child.poll() is not None:
                sys.exit(f"{name} has stopped. See {self.folder / name}.log.")

    def wait(self, name, ready):
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            self.check_alive()
            if time.monotonic() > deadline:
                sys.exit(f"{name} did not start. See {self.folder / name}.log.")
            time.sleep(0.5)

    def postgres(self):
        data, password = self.folder / "postgres", self.settings["password"]
        if not (data / "PG_VERSION").exists():
            data.mkdir(exist_ok=True)
            write_private(file := self.folder / "password", password)
            for path in (data, file) if AS_POSTGRES else ():
                shutil.chown(path, "postgres")
            options = ["-U", "postgres", "-A", "scram-sha-256", "-E", "UTF8", f"--pwfile={file}"]
            subprocess.check_output([program("initdb"), data, *options], cwd=data, **AS_POSTGRES)
            file.unlink()
        address = ["-h", HOST, "-p", str(self.ports["postgres"])]
        command = ["postgres", "-D", data, *address, "-k", ""]
        self.spawn("postgres", *command, stop=signal.SIGINT, **AS_POSTGRES)
        self.wait("postgres", lambda: succeeds(program("pg_isready"), *address))
        signed_in = self.env | {"PGUSER": "postgres", "PGPASSWORD": password}
        for database in ("mlflow", "prefect"):  # this fails harmlessly after the first start
            succeeds(program("createdb"), *address, database, env=signed_in)
        return f"postgres:{password}@{HOST}:{self.ports['postgres']}"

    def s3(self):
        command = f"weed server -dir=. -ip={HOST} -ip.bind={HOST} -master.telemetry=false".split()
        command += ["-s3", "-s3.port.iceberg=0", "-volume.max=0", "-master.volumeSizeLimitMB=1024"]
        self.spawn("s3", *command, *(f"-{name}={self.ports[name]}" for name in WEED_PORTS))
        create = Path(__file__).with_name("create_bucket.py")
        self.wait("s3", lambda: succeeds(sys.executable, create, env=self.env))

    def servers(self, database):
        store = {"MLFLOW_BACKEND_STORE_URI": f"postgresql+psycopg2://{database}/mlflow"}
        upgrade = Path(__file__).with_name("upgrade_database.py")
        with (self.folder / "mlflow.log").open("a") as log:
            done = subprocess.run([sys.executable, upgrade], env=self.env | store, stderr=log)
        if done.returncode:
            sys.exit(f"MLflow's database could not be upgraded. See {log.name}.")
        self.spawn(
            "mlflow",
            *f"mlflow server --host {HOST} --port {self.ports['mlflow']} --workers 1".split(),
            "--artifacts-destination=s3://mlflow",
            **store,
        )
        self.spawn(
            "prefect",
            *f"prefect server start --host {HOST} --port {self.ports['prefect']}".split(),
            PREFECT_SERVER_DATABASE_CONNECTION_URL=f"postgresql+asyncpg://{database}/prefect",
            # Leases kept in memory are lost in a restart, and their slots then stay taken.
            PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE=(
                "prefect.server.concurrency.lease_storage.filesystem"
            ),
        )
        self.wait("mlflow", lambda: answers(self.variables["MLFLOW_TRACKING_URI"] + "/health"))
        self.wait("prefect", lambda: answers(self.variables["PREFECT_API_URL"] + "/health"))

    def worker(self, name, pool, *options, **env):
        command = f"prefect worker start --pool {pool} --type process".split()
        self.spawn(name, *command, *options, AVGTASKS_CACHE_DIR=str(self.folder / name), **env)
        self.wait(name, lambda: answers(f"{self.variables['PREFECT_API_URL']}/work_pools/{pool}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gpus", type=int, default=1, help="one worker for each (default: 1)")
    arguments = parser.parse_args()
    (folder := arguments.folder.absolute()).mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        stack = Stack(folder, cleanup)
        database = stack.postgres()
        stack.s3()
        stack.servers(database)
        stack.worker("cpu-worker", "cpu", CUDA_VISIBLE_DEVICES="")
        for gpu in range(arguments.gpus):
            stack.worker(f"gpu-worker-{gpu}", "gpu", "--limit=1", CUDA_VISIBLE_DEVICES=str(gpu))
        exports = (f"export {k}={shlex.quote(v)}\n" for k, v in stack.variables.items())
        write_private(folder / "env", "".join(exports))
        print(f"MLflow:  {stack.variables['MLFLOW_TRACKING_URI']}")
        print(f"Prefect: {stack.variables['PREFECT_API_URL'].removesuffix('/api')}")
        print(f"Ready. In another shell: source {shlex.quote(str(folder / 'env'))}", flush=True)
        while True:
            stack.check_alive()
            time.sleep(1)


if __name__ == "__main__":
    main()
