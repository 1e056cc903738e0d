"""Fixtures that point the real clients at servers on loopback."""

import os
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.harness.servers import Server


@pytest.fixture(scope="session")
def _server():
    with Server() as server:
        yield server
        server.shutdown()


@pytest.fixture
def loopback_only(monkeypatch):
    """A client that turns to any other host fails the test, before anything is sent."""
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1", "localhost", None):
            pytest.fail(f"a client tried to reach {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def server(_server, loopback_only, monkeypatch, tmp_path_factory):
    # Both libraries read their settings when imported, so they must not first be imported under these.
    import datasets.config
    from huggingface_hub import HfFileSystem, constants

    home = tmp_path_factory.mktemp("hub")
    for name, value in (_server.environment(home) | {"LIGHTNING_LLM_ATTEMPTS": "3"}).items():
        monkeypatch.setenv(name, value)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, _server.url)
    hub = {"HUGGINGFACE_CO_URL_TEMPLATE": template, "ENDPOINT": _server.url, "HF_HUB_CACHE": str(home)}
    for name, value in (hub | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
        monkeypatch.setattr(constants, name, value)
    ours = {"HF_ENDPOINT": _server.url, "HF_DATASETS_CACHE": home, "DOWNLOADED_DATASETS_PATH": home}
    for name, value in (ours | {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}).items():
        monkeypatch.setattr(datasets.config, name, value)
    HfFileSystem.clear_instance_cache()
    _server.reset()
    return _server


@pytest.fixture(scope="session")
def _moto():
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    yield f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
    moto.stop()


@pytest.fixture
def s3(_moto, loopback_only, monkeypatch):
    """A client for an empty bucket named `corpus`."""
    import boto3
    import requests

    settings = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    for name, value in (settings | {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": _moto}).items():
        monkeypatch.setenv(name, value)
    requests.post(f"{_moto}/moto-api/reset", timeout=30)
    client = boto3.client("s3")
    client.create_bucket(Bucket="corpus")
    return client


def disk_use(folder):
    """Of files that were there at one moment. A walk can meet an entry, and then the file for which it was evicted."""
    sizes = {}
    for root, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                stat = Path(root, name).stat()
                sizes[stat.st_ino] = Path(root, name), stat.st_size
    return sum(size for path, size in sizes.values() if path.exists())


@contextmanager
def watching_disk_use(folder):
    """Yields a list that gets the folder's size every few milliseconds."""
    sizes, over = [], threading.Event()

    def watch():
        while not over.wait(0.002):
            sizes.append(disk_use(folder))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield sizes
    finally:
        over.set()
        watcher.join()
