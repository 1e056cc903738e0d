"""Being told to leave: SIGUSR1 asks for a requeue, and SIGTERM for an end, unless the job is being pre-empted.

The command line starts to watch before it loads anything heavy, so this file imports neither torch nor Lightning.
"""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from typing import Any, NoReturn

from lightning_llm.console import is_first_rank, say

_SIGNALS = [getattr(signal, name) for name in ("SIGUSR1", "SIGTERM") if hasattr(signal, name)]
# The shipped SLURM script asks for five minutes' notice.
_GRACE_SECONDS = 240
# A shell adds this to the signal that ended a process. So do we, so that nothing takes the run for finished.
_KILLED = 128


class SignalWatch:
    """Until `defer` is called there is nothing to save, and a signal ends the process at once.

    After it, a signal only sets `received`: a handler that did more would meet the other ranks in different
    collectives. If the ranks have not agreed to stop within the grace, the job leaves with its last checkpoint.
    """

    def __init__(self) -> None:
        self.received = 0
        self._deferring = False
        self._process = os.getpid()
        self._earlier: dict[int, Any] = {}
        self._deadline: threading.Timer | None = None
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}

    def defer(self) -> None:
        self._deferring = True

    def agree_on(self, number: int) -> None:
        self.received = number
        self._lift_deadline()

    def _lift_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()

    def close(self) -> None:
        self._lift_deadline()
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, _: object) -> None:
        # A forked worker inherits the handler, and is stopped by its rank.
        if os.getpid() != self._process or self.received:
            return
        self.received = number
        # In a thread, as the signal may have come while this one holds the console.
        self._deadline = threading.Timer(_GRACE_SECONDS if self._deferring else 0, _leave_unsaved, [number])
        self._deadline.daemon = True
        self._deadline.start()


def requeue_if_asked(number: int) -> None:
    """Requeue the SLURM job if this signal asks for it. Only the first rank calls this."""
    if (job := os.environ.get("SLURM_JOB_ID")) is None:
        return
    if (task := os.environ.get("SLURM_ARRAY_TASK_ID")) is not None:
        # One task of an array has the array's own id, which would requeue all of them.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    try:
        if number != signal.SIGTERM or _is_in_grace_time(job):
            _scontrol("requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        say(f"Job {job} could not be requeued. Submit it again to resume. {getattr(error, 'stderr', None) or error}")


def _is_in_grace_time(job: str) -> bool:
    """SLURM announces a pre-emption with SIGTERM. A job that then exits before its time counts as failed."""
    state = _scontrol("show", "job", job)
    return "JobState=RUNNING" in state and re.search(r"\bPreemptTime=(?!None)", state) is not None


def _scontrol(*arguments: str) -> str:
    return subprocess.run(["scontrol", *arguments], check=True, capture_output=True, text=True, timeout=60).stdout


def spare_worker(_: int) -> None:
    """Make a DataLoader's worker ignore a scheduler's SIGTERM, since its death would end its rank unsaved."""
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey_only_parent, daemon=True).start()


def _obey_only_parent() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


def leave_saved(number: int, trainer: Any) -> NoReturn:
    """Called by every rank once the checkpoint is written."""
    name, step = signal.Signals(number).name, trainer.global_step
    say(f"Saved after step {step:,}, and stopping on {name}. The same command goes on from here.")
    if trainer.is_global_zero:
        requeue_if_asked(number)
    trainer.strategy.barrier()
    sys.exit(_KILLED + number)


def _leave_unsaved(number: int) -> NoReturn:
    say(f"Stopping on {signal.Signals(number).name}, with no new checkpoint. The same command goes on from here.")
    if is_first_rank():
        requeue_if_asked(number)
    else:
        # A rank that left first would take the job down before it is requeued.
        time.sleep(10)
    os._exit(_KILLED + number)
