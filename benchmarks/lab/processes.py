"""Runs a function in several processes that are one job, on loopback."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def in_processes(count: int, work: Callable[[Path], Any]) -> list[Any]:
    """Each process's result. `work` must be importable, and gets a folder that they share."""
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.spawn(_run, (count, Path(name), work), count)
        return [json.loads(Path(name, f"{rank}.json").read_text()) for rank in range(count)]


def _run(rank: int, count: int, folder: Path, work: Callable[[Path], Any]) -> None:
    own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    own |= {"OMP_NUM_THREADS": 1, "ACCELERATE_USE_CPU": 1}
    os.environ |= {name: str(value) for name, value in own.items()}
    # accelerate asks for an address, and then finds the group already formed.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    torch.set_num_threads(1)
    if count > 1:
        # Through a file, since torch's own meeting point listens on every interface.
        torch.distributed.init_process_group(
            "gloo", (folder / "meeting").as_uri(), rank=rank, world_size=count
        )
    else:
        del os.environ["RANK"], os.environ["LOCAL_RANK"]
    (folder / f"{rank}.json").write_text(json.dumps(work(folder)))
    if count > 1:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
