"""Memory whose address a kernel holds stays where it is, whichever thread made it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from optlinear.formats import ColumnOrders
from optlinear.formats.once import one_for_all
from optlinear.kernels.self_checks import SelfChecks


def in_threads(job, count=4):
    with ThreadPoolExecutor(count) as pool:
        return [running.result() for running in [pool.submit(job) for _ in range(count)]]


def test_threads_that_all_miss_get_one_result():
    all_inside = threading.Barrier(4, timeout=60)

    @one_for_all
    def table():
        all_inside.wait()
        return torch.zeros(1)

    assert all(result is table() for result in in_threads(table))


def test_a_self_check_runs_once_for_all_threads():
    checks, runs = SelfChecks(torch.device("cpu")), []

    def check():
        runs.append(threading.Event().wait(0.02))
        return True

    assert all(in_threads(lambda: checks.passes("decode", check))) and len(runs) == 1


def test_column_orders_outlast_what_is_done_to_their_source_and_their_pickle():
    source = torch.tensor([[0, 1, 1, 0, 2]], dtype=torch.int16)
    orders = ColumnOrders(source)
    address = orders.table.data_ptr()
    source.zero_()
    # What torch.multiprocessing does to each tensor that it sends.
    orders.__reduce__()[1][0].share_memory_()
    assert orders.table.data_ptr() == address and orders.table.tolist() == [[0, 1, 1, 0, 2]]
