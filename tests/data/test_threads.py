import threading
import time

import pytest

from lightning_llm.data.threads import map_ahead


def test_results_keep_their_order_while_later_items_are_worked_on():
    second_has_begun = threading.Event()

    def work(item):
        second_has_begun.set() if item else second_has_begun.wait(10)
        return item, second_has_begun.is_set()

    assert list(map_ahead(work, range(5), 2)) == [(item, True) for item in range(5)]


def test_it_reads_only_a_little_ahead_and_a_failure_leaves_no_work_running():
    taken, ended = [], []

    def work(item):
        time.sleep(0.02 * item)
        ended.append(item)
        return 1 / (item - 1)

    with pytest.raises(ZeroDivisionError):
        list(map_ahead(work, (taken.append(item) or item for item in range(100)), 2))
    assert taken == sorted(ended) == [0, 1, 2, 3]
