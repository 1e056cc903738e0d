"""Asking a hub once a job. It counts requests by the account, so one from each rank would end a large job at its start.

The first rank to come to a question asks it, and leaves the answer in the job's store for the others. No rank waits
for another to come to the same point, so this works from any thread and wherever a model or a tokenizer is loaded.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import distributed

from lightning_llm.compat.huggingface_hub import intercepting_requests
from lightning_llm.data.hashing import digest
from lightning_llm.data.sources.remote.retry import with_retries

T = TypeVar("T")

_times_asked: Counter[str] = Counter()


def once_a_job(question: object, ask: Callable[[], T]) -> T:
    """The n-th time that a rank has a question, it gets the job's n-th answer. If asking raised, each asks itself."""
    if not distributed.is_initialized() or distributed.get_world_size() == 1:
        return ask()
    store: Any = distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
    name = digest(question)
    _times_asked[name] += 1
    key = f"lightning_llm/{name}/{_times_asked[name]}"
    answers: list[T] = []
    if store.add(f"{key}/ranks", 1) > 1:
        answers = pickle.loads(store.get(key))
        return answers[0] if answers else ask()
    try:
        answers.append(ask())
    finally:
        store.set(key, pickle.dumps(answers))
    return answers[0]


@contextmanager
def asking_hub_once() -> Iterator[None]:
    """Within the block, all ranks share the Hugging Face Hub's answers, and so also load the same commit.

    A node that lacks a file still downloads it.
    """
    with intercepting_requests(_send):
        yield


def _send(send: Callable[..., Any], request: Any, **options: Any) -> Any:
    url = str(request.url)
    # A token for downloads is not left in the store, which has no password.
    if options.get("stream") or request.method not in ("GET", "HEAD") or "/datasets/" in url or "-token/" in url:
        return send(request, **options)
    kind, status, headers, content = once_a_job((request.method, url), partial(_ask, send, request, options))
    return kind(status, headers=headers, content=content, request=request)


def _ask(send: Callable[..., Any], request: Any, options: dict[str, Any]) -> tuple[Any, int, list[Any], bytes]:
    response = send(request, **options)
    # The client itself waits when it is refused a file, but gives up at once on the API.
    if response.status_code == 429 and "/api/" in request.url.path:
        response = with_retries(request.url.path, lambda: _unless_limited(send(request, **options)))
    # The content is decoded by now.
    headers = [item for item in response.headers.multi_items() if item[0] not in ("content-encoding", "set-cookie")]
    return type(response), response.status_code, headers, response.content


def _unless_limited(response: Any) -> Any:
    return response.raise_for_status() if response.status_code == 429 else response
