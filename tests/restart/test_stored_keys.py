"""What supervisors and workers of different versions pass to one another keeps the release's keys."""

import json

import msgspec

from hyperpar.restart.supervisor.fence import Fence
from hyperpar.restart.supervisor.job import Job

RELEASED_RECORD = {
    "version": 7,
    "generation": 2,
    "phase": "running",
    "members": [{"id": "first", "address": "127.0.0.1", "ports": [1, 2], "workers": 2}],
    "waiting": {"second": {"id": "second", "address": "127.0.0.1", "ports": [3, 4], "workers": 1}},
    "finished": [],
    "history": [[10.0, False, 5.0]],
    "cause": {
        "time": 9.5,
        "summary": "exited with status 3",
        "rank": 1,
        "detail": "",
        "is_preemption": False,
        "is_symptom": False,
        "is_final": False,
    },
    "verdict": "",
    "since": 11.0,
}
RELEASED_FENCE = {"url": "redis://127.0.0.1", "job_id": "train.py", "generation": 2, "patience": 600.0}


def test_a_jobs_record_is_read_and_written_as_the_release_did():
    job = msgspec.json.decode(json.dumps(RELEASED_RECORD), type=Job)
    assert (job.attempt_id, job.attempt_number, job.world_size) == (2, 1, 2)
    assert json.loads(msgspec.json.encode(job)) == RELEASED_RECORD


def test_a_fence_is_read_and_written_as_the_release_did():
    fence = msgspec.json.decode(json.dumps(RELEASED_FENCE), type=Fence)
    assert fence.attempt_id == 2
    assert json.loads(msgspec.json.encode(fence)) == RELEASED_FENCE
