"""Files rotating through a cache that is much smaller than they are."""

import gc
import multiprocessing
import os
import pickle
import re
import signal
import threading
import time

import pytest

from lightning_llm import PackedTextDataset, PretrainDataModule, RotatingFiles, UserError
from lightning_llm.data.cache.eviction import NoRoom
from lightning_llm.data.cache.folder import Cache
from lightning_llm.data.sizes import parse_size
from tests.harness.remote import disk_use, watching_disk_use
from tests.harness.tiny import documents, ids_of, write_jsonl

SIZE = 100_000


@pytest.fixture
def contents(server):
    contents = [os.urandom(SIZE) for _ in range(8)]
    server.commit({f"part-{number}.bin": content for number, content in enumerate(contents)})
    return contents


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("room_for", [1, 2, 3])
def test_each_file_comes_whole_and_once_within_the_limit(server, contents, tmp_path, room_for):
    limit = room_for * SIZE + 20_000
    files = RotatingFiles(server.urls(), cache_dir=tmp_path, cache_limit=limit)
    assert (len(files), sum(server.downloads.values())) == (8, 0)
    with watching_disk_use(tmp_path) as sizes:
        assert [path.read_bytes() for path in files] == contents
    assert max(sizes) <= limit
    assert server.downloads == dict.fromkeys(server.files, 1)


def test_the_next_file_is_fetched_while_this_one_is_in_use(server, contents, tmp_path):
    files = RotatingFiles(server.urls(), cache_dir=tmp_path, cache_limit=2 * SIZE + 20_000)
    first = files[3]
    wait_for(lambda: server.downloads["part-4.bin"])
    assert first.read_bytes() == contents[3]
    assert first.name.endswith("part-3.bin")
    files[4]
    wait_for(lambda: server.downloads["part-5.bin"])
    assert not first.exists()


def test_it_is_a_sequence_that_can_be_sliced_and_pickled(server, contents):
    files = RotatingFiles(server.urls())
    assert files[-1].read_bytes() == contents[-1]
    assert [path.read_bytes() for path in pickle.loads(pickle.dumps(files[1::4]))] == contents[1::4]
    with pytest.raises(IndexError):
        files[8]


def test_a_cached_file_that_was_damaged_is_fetched_again(server, contents):
    path = RotatingFiles("ms://owner/name/part-0.bin")[0]
    path.write_bytes(bytes(SIZE))
    assert RotatingFiles("ms://owner/name/part-0.bin")[0].read_bytes() == contents[0]


def test_local_files_are_given_as_they_are(tmp_path):
    paths = [write_jsonl(tmp_path / f"{number}.jsonl", ["x"]) for number in range(3)]
    assert list(RotatingFiles(tmp_path, cache_limit=1)) == paths == sorted(tmp_path.iterdir())


def test_a_file_larger_than_the_limit_is_refused_before_it_is_fetched(server, contents):
    with pytest.raises(UserError, match=r"cache_limit is 50 kB, but 10\d kB is needed"):
        RotatingFiles(server.urls(), cache_limit="50kB")[0]
    assert not server.downloads


@pytest.mark.parametrize("limit", ["20kB", "60kB", "120kB"])
def test_too_small_a_limit_is_refused_at_the_start_with_a_size_that_then_suffices(server, tmp_path, limit, monkeypatch):
    monkeypatch.setattr("lightning_llm.data.stream.Background", lambda call: None)
    texts = documents(3000, longest=80)
    for number in range(20):
        write_jsonl(tmp_path / "in" / f"{number}.jsonl", texts[number::20])
    server.publish(tmp_path / "in")

    def batches(limit):
        return PackedTextDataset(
            server.urls(), "bytes", window_size="20kB", cache_dir=tmp_path / "c", cache_limit=limit
        )

    with pytest.raises(UserError, match=f"cache_limit is {limit[:-2]} kB, .* lower window_size") as refusal:
        next(iter(batches(limit)))
    needed = parse_size("", re.search(r"but (.*) is needed", str(refusal.value))[1])
    # The traceback keeps the refused window open.
    del refusal
    gc.collect()
    assert sum(batch["input_ids"].sum() for batch in batches(needed)) == sum(sum(ids_of(text)) for text in texts)
    assert disk_use(tmp_path / "c") <= needed < disk_use(tmp_path / "in") * 0.75


@pytest.mark.parametrize(("last_epoch", "ahead"), [(0, [(0, 1), (0, 2)]), (1, [(0, 1), (0, 2), (1, 0)])])
def test_each_window_starts_the_next_also_across_an_epochs_end_but_not_past_the_last(
    server, tmp_path, monkeypatch, last_epoch, ahead
):
    started = []
    monkeypatch.setattr("lightning_llm.data.stream.Background", lambda call: started.extend(call.args))
    size = write_jsonl(tmp_path / "in" / "a.jsonl", documents(90)).stat().st_size
    server.publish(tmp_path / "in")
    data = PretrainDataModule(server.urls(), tokenizer="bytes", window_size=size // 3 + 1)
    data.data_pipeline.stream().last_epoch = last_epoch
    list(data.train_dataloader())
    assert [(start.epoch, start.window) for start in started] == ahead


def hold_everything(folder, ready):
    cache = Cache(folder, 150_000)
    with cache.lock("key"), cache.evictor.room(SIZE, download=True) as partial:
        partial.write_bytes(bytes(SIZE))
        ready.set()
        time.sleep(60)


def test_a_killed_process_leaves_no_lock_claim_or_partial_file_in_the_way(server, contents, tmp_path):
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    holder = context.Process(target=hold_everything, args=(tmp_path, ready))
    holder.start()
    assert ready.wait(60)
    with Cache(tmp_path).lock("key", wait=False) as held:
        assert not held
    os.kill(holder.pid, signal.SIGKILL)
    with Cache(tmp_path).lock("key"):
        assert RotatingFiles(server.urls()[0], cache_dir=tmp_path, cache_limit=150_000)[0].read_bytes() == contents[0]
    holder.join()
    assert disk_use(tmp_path) < SIZE + 5000


def write_under_a_lock(folder, ready, size):
    cache = Cache(folder, 150_000)
    with cache.lock("next"):
        ready.set()
        try:
            with cache.evictor.room(size):
                os._exit(0)
        except NoRoom:
            os._exit(3)


@pytest.mark.parametrize("releases", [False, True])
def test_a_process_waits_for_room_only_while_the_holder_can_go_on(tmp_path, monkeypatch, releases):
    """As when the next window does not fit beside this one, and the rank waits for the process that prepares it."""
    monkeypatch.setattr("lightning_llm.data.cache.eviction._DEADLOCK_SECONDS", 0.2)
    monkeypatch.setattr("lightning_llm.data.cache.eviction._PATIENCE_SECONDS", 20)
    cache, context = Cache(tmp_path, 150_000), multiprocessing.get_context("fork")
    hold = cache.evictor.hold(["this"])
    with cache.evictor.room(SIZE) as partial:
        partial.write_bytes(bytes(SIZE))
        cache.adopt(partial, "this")
    ready = context.Event()
    writer = context.Process(target=write_under_a_lock, args=(tmp_path, ready, SIZE))
    writer.start()
    assert ready.wait(60)
    if releases:
        time.sleep(0.6)
        del hold
    with cache.lock("next"):
        writer.join()
    assert writer.exitcode == (0 if releases else 3)


def test_a_program_ends_without_waiting_for_the_file_that_is_fetched_ahead(server, contents):
    server.faults["part-1.bin"] = [0.5]
    before = set(threading.enumerate())
    assert RotatingFiles(server.urls())[0].read_bytes() == contents[0]
    fetching = [thread for thread in set(threading.enumerate()) - before if "process_request" not in thread.name]
    assert fetching
    assert all(thread.daemon for thread in fetching)
    wait_for(lambda: server.downloads["part-1.bin"])
