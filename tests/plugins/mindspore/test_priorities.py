import os
from concurrent.futures import ThreadPoolExecutor

from hyperpar_mindspore import priorities


def test_threads_give_way_only_while_the_job_is_joined():
    with ThreadPoolExecutor(1) as pool:
        with priorities.giving_way():
            assert pool.submit(os.sched_getscheduler, 0).result() == os.SCHED_BATCH
        assert pool.submit(os.sched_getscheduler, 0).result() == os.sched_getscheduler(0) == os.SCHED_OTHER
