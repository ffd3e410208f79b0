"""A real PostgreSQL server and a real Ray, both on loopback alone."""

import contextlib
import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

PASSWORD = "s3cr3t-Pw"
_TOKEN = secrets.token_hex(32)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def postgres_programs():
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return installed[-1].parent if installed else None


class Postgres:
    def __init__(self, programs, folder):
        self.programs, self.folder = programs, folder
        self.port = free_port()
        self._numbers = itertools.count()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        (folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "-D", "data", "-U", "quant", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "-N")
        self.start()

    def _run(self, program, *arguments):
        subprocess.run(
            [self.programs / program, *arguments],
            cwd=self.folder,
            user=self._user,
            env={"PGPASSWORD": PASSWORD},
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync=off"
        self._run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "-w", "-D", "data", "-m", "fast")

    def new_database(self):
        name = f"test{next(self._numbers)}"
        self._run("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "quant", name)
        return f"postgresql://quant:{PASSWORD}@127.0.0.1:{self.port}/{name}"


class RayCluster:
    @staticmethod
    def private_variables(home):
        """Without the first three, Ray looks for a public address and for cloud metadata services."""
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "HOME": str(home)}
        private["RAY_USAGE_STATS_REPORT_URL"] = ""  # `ray start` would otherwise report that reporting is off
        return private | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}

    def __init__(self, home):
        port, client_port, log = free_port(), free_port(), home / "start.log"
        self.address, self.client_address = f"127.0.0.1:{port}", f"ray://127.0.0.1:{client_port}"
        options = ["--head", "--block", "--num-cpus=2", "--include-dashboard=false", "--object-store-memory=100000000"]
        options += [f"--port={port}", f"--ray-client-server-port={client_port}", f"--temp-dir={home}"]
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", *options],
                # With gRPC's fork handlers, the server that Ray starts for a ray:// client sometimes dies at once.
                env=os.environ | self.private_variables(home) | {"GRPC_ENABLE_FORK_SUPPORT": "0"},
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        wait_for(lambda: "runtime started" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()

    def workers(self):
        """Returns the ids of the cluster's processes that are running a job."""
        return [pid for pid, title in descendants(self._process.pid).items() if title.startswith("ray::leadline")]

    def stop(self):
        for pid in [*descendants(self._process.pid), self._process.pid] if self._process.poll() is None else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._process.wait()


def descendants(pid):
    """Returns the command line of each of a process's descendants, by id."""
    commands = {}
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                for child in map(int, (task / "children").read_text().split()):
                    commands |= {child: Path(f"/proc/{child}/cmdline").read_text()} | descendants(child)
    return commands
