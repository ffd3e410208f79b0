"""Ray's driver, which passes jobs from its parent to the cluster and their outcomes back. A text is an error."""

from importlib.metadata import version
from typing import Any

import ray

from leadline.research.executors.child import Parent
from leadline.research.executors.cluster import LEAVE
from leadline.research.jobs import KILLED, attempt

_PAUSE_SECONDS = 0.01


def main() -> None:
    parent = Parent()
    try:
        _serve(parent, *parent.arguments)
    except Exception as error:  # Ray, gRPC and the nodes' imports share no kind of error
        last = next((own for own in reversed(str(error).splitlines()) if own.strip()), type(error).__name__)
        needs = f" Each node needs Leadline {version('leadline')}." * ("leadline" in last.lower())
        parent.line.send(f"{last.strip().rstrip('.')}.{needs}")


def _serve(parent: Parent, address: str, device: str) -> None:
    ray.init(address, log_to_driver=False)
    resources = ray.cluster_resources()
    if device == "cuda" and not resources.get("GPU"):
        parent.line.send("it has no GPU. Give --device cpu.")
        return
    device = "cuda" if device != "cpu" and resources.get("GPU") else "cpu"
    parent.line.send((int(resources.get("GPU" if device == "cuda" else "CPU", 0)), device))
    ours = version("leadline")

    def checked(*arguments: Any) -> Any:
        if (theirs := version("leadline")) != ours:
            raise ImportError(f"A node has Leadline {theirs}")
        return attempt(*arguments)

    task: Any = ray.remote(num_cpus=1, num_gpus=int(device == "cuda"), max_retries=1)(checked).options(name="leadline")
    market, running = ray.put(parent.market), dict[Any, int]()
    while True:
        while work := parent.take(_PAUSE_SECONDS if running else None):
            if work == LEAVE:
                ray.shutdown()
                return
            running[task.remote(market, work[1], device)] = work[0]
        for done in ray.wait(list(running), timeout=_PAUSE_SECONDS)[0]:
            try:
                outcome = ray.get(done)
            except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
                outcome = KILLED
            parent.line.send((running.pop(done), outcome))
