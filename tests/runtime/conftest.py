import functools

import pytest

from tests.harness.promises import Runs
from tests.harness.tasks import task_config


@pytest.fixture(scope="session")
def runs_of(tmp_path_factory):
    @functools.cache
    def runs_of(task, **settings):
        folder = tmp_path_factory.mktemp("task")
        return Runs(folder, task_config(task, folder, **settings))

    return runs_of
