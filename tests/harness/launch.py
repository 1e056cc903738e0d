"""Runs `lightning-llm` on several real processes, without paying for the imports each time."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import yaml

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.harness.preloaded"])


class Outcome(NamedTuple):
    codes: list
    output: str


def write_config(path, config):
    path.write_text(yaml.safe_dump(config))
    return path


def launch(arguments, processes=1, *, env=None, timeout=120, kill_when=None, wait_for_all=False):
    """One process for each rank. When one fails, or `kill_when()` holds, all get SIGKILL, as from a scheduler.

    `arguments` are those of `lightning-llm`, or a function to call in their place.
    `{rank}` in a value of `env` stands for the rank. `processes` is None for a command that takes no trainer.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    hardware = [] if processes is None else [f"--trainer.devices={processes}", "--trainer.accelerator=cpu"]
    arguments = arguments if callable(arguments) else [*map(str, arguments), *hardware]
    with tempfile.NamedTemporaryFile("r") as log:
        environments = [shared | {"LOCAL_RANK": str(rank)} for rank in range(processes or 1)]
        for rank, own in enumerate(environments):
            own |= {name: value.format(rank=rank) for name, value in (env or {}).items()}
        ranks = [_SERVER.Process(target=_rank, args=(arguments, own, log.name)) for own in environments]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + timeout
        try:
            while any(rank.is_alive() for rank in ranks) and (wait_for_all or not any(rank.exitcode for rank in ranks)):
                assert time.monotonic() < deadline, f"the ranks hang:\n{Path(log.name).read_text()}"
                if kill_when is not None and kill_when():
                    break
                wait([rank.sentinel for rank in ranks if rank.is_alive()], timeout=0.005 if kill_when else 1)
        finally:
            for rank in ranks:
                _kill_with_children(rank)
        return Outcome([rank.exitcode for rank in ranks], log.read())


def succeed(arguments, processes=1, **options):
    outcome = launch(arguments, processes, **options)
    assert outcome.codes == [0] * (processes or 1), outcome.output
    return outcome.output


def _kill_with_children(rank):
    if rank.exitcode != 0:
        try:
            os.killpg(rank.pid, signal.SIGKILL)
        except ProcessLookupError:
            rank.kill()
    rank.join()


def _rank(arguments, environment, log):
    import torch

    from lightning_llm.cli import main

    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if callable(arguments):
        arguments()
    else:
        sys.argv[1:] = arguments
        main()
