"""The one JSON report. It is written again after every result, so that a run that is cut short leaves them all."""

import json
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Entry = dict[str, Any]


class Report:
    """Each entry's `status` is `passed`, `failed`, `skipped`, `out of memory`, `out of time` or `not finished`."""

    def __init__(self, path: Path, minutes: float) -> None:
        self._path, self._began, self._lock = path, time.monotonic(), threading.Lock()
        self._deadline = self._began + 60 * minutes
        self.content: dict[str, Any] = {"passed": False, "finished": False, "checks": {}}
        path.parent.mkdir(parents=True, exist_ok=True)

    @property
    def checks(self) -> dict[str, Entry]:
        return self.content["checks"]

    def note(self, **news: Any) -> None:
        with self._lock:
            self.content |= news | {"seconds": round(time.monotonic() - self._began)}
            (partial := self._path.with_suffix(".partial")).write_text(json.dumps(self.content, indent=2) + "\n")
            partial.replace(self._path)

    def run(self, name: str, most_seconds: float, check: Callable[[float], Entry]) -> None:
        """`check` gets the seconds that it may take, and raises a TimeoutError after them."""
        self._set(name, {"status": "not finished"})
        began = time.monotonic()
        try:
            if (seconds := min(most_seconds, self._deadline - began)) < 5:
                raise TimeoutError
            entry = {"status": "passed"} | check(seconds)
        except TimeoutError:
            entry = {"status": "out of time"}
        except Exception as error:
            entry = {"status": "out of memory" if "OutOfMemoryError" in str(error) else "failed"}
            entry["error"] = str(error)[-4000:]
        self._set(name, entry | {"seconds": round(time.monotonic() - began, 1)})
        print(f"{name}: {', '.join(f'{key} {value}' for key, value in self.checks[name].items())}", flush=True)

    def _set(self, name: str, entry: Entry) -> None:
        with self._lock:
            self.checks[name] = entry
        self.note()
