"""A real SLURM cluster of two nodes on loopback. It needs root, and Debian's slurm-wlm and munge."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

_CONFIG = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=2000
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ReturnToService=2
KillWait=5
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=16000
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=16000
PartitionName=all Nodes=n1,n2 Default=YES GraceTime=120
PartitionName=urgent Nodes=n1,n2 PriorityTier=9 PreemptMode=OFF
"""


class Cluster:
    def __init__(self, config):
        self.environment = os.environ | {
            "SLURM_CONF": str(config),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }

    def run(self, *command, check=True):
        options = {"env": self.environment, "capture_output": True, "text": True, "timeout": 60}
        result = subprocess.run(list(map(str, command)), **options)
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip()

    def job(self, number):
        return dict(field.partition("=")[::2] for field in self.run("scontrol", "-o", "show", "job", number).split())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


@contextmanager
def running_cluster():
    if os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        pytest.skip("needs root, and Debian's slurm-wlm and munge")
    # A socket's path must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as name, ExitStack() as daemons:
        folder, host = Path(name), socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, host=host, ports=[free_port() for _ in "123"]))
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        cluster = Cluster(folder / "slurm.conf")

        def start(*command):
            daemon = subprocess.Popen(command, env=cluster.environment, stdout=subprocess.DEVNULL, cwd=folder)
            daemons.callback(_stop, daemon)

        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: cluster.run("sinfo", "-h", "-o", "%D %t", check=False) == "2 idle", 60)
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--user=root")
            wait_until(lambda: not cluster.run("squeue", "-h"), 60)


def _stop(daemon):
    daemon.terminate()
    try:
        daemon.wait(20)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
