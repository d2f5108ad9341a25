import threading

import pytest

from afinar.checkpoint.scheduler import once, parallel_map, use_threads


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_nested_maps_finish_in_order_and_share_a_statistic(threads):
    calls = []
    total = once(lambda: calls.append(1) or sum(parallel_map(abs, range(-50, 0))))

    def row(i):
        return parallel_map(lambda j: i * j + total(), range(9))

    with use_threads(threads):
        assert parallel_map(row, range(9)) == [[i * j + 1275 for j in range(9)] for i in range(9)]
    assert calls == [1]


def test_the_asked_number_of_threads_work_at_once():
    meeting = threading.Barrier(3, timeout=30)
    with use_threads(3):
        assert sorted(parallel_map(lambda _: meeting.wait(), range(3))) == [0, 1, 2]


def test_a_nested_failure_surfaces_and_stops_the_rest():
    started = []

    def inner(i):
        started.append(i)
        return parallel_map(lambda j: 1 / (i + j), range(3))

    with use_threads(1), pytest.raises(ZeroDivisionError):
        parallel_map(inner, range(100))
    assert started == [0]
