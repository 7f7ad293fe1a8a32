"""A hang is shown at the main thread's line, whatever other threads and processes a worker has."""

from tests.support.consoles import WiredNode, write_script

PARTS = """
def idle(): time.sleep(600)
def waiting(): time.sleep(600)
def stuck(): time.sleep(600)
def start_threads(count):
    for _ in range(count): threading.Thread(target=idle, daemon=True).start()
"""


def hang_of(directory, code, *options):
    script = write_script(directory, PARTS + code)
    with WiredNode(directory, "--hang-timeout", 2, "--max-restarts", 0, *options, script) as node:
        (failure,) = node.ends_with(1, 60).events("attempt_failed")
    return failure


def calls(failure):
    """The report's headings, and the function of each frame."""
    return [line.split()[-1] if line.startswith(" ") else line for line in failure["detail"].splitlines()]


def test_other_threads_neither_show_nor_shift_the_blame(tmp_path):
    # Python writes the stacks of at most 100 threads.
    code = "start_threads([120, 1, 1][rank]); ping(); ping()\n(stuck if rank == 2 else waiting)()"
    failure = hang_of(tmp_path, code, "--nproc-per-node", 3)
    assert (failure["rank"], failure["is_symptom"]) == (2, False)
    headings = [line for line in calls(failure) if line.startswith("rank")]
    assert calls(failure) == [headings[0], "waiting", "<module>", headings[1], "stuck", "<module>"]
    assert "in idle" in (tmp_path / "node/rank2.err").read_text()


def test_a_forked_child_that_gets_the_signal_stays_silent_and_alive(tmp_path):
    code = """
from hyperpar.restart.supervisor.stacks import ALL_THREADS_SIGNAL
def child(): signal.raise_signal(ALL_THREADS_SIGNAL); os._exit(0)
assert os.waitpid(os.fork() or child(), 0)[1] == 0
ping(); ping(); stuck()
"""
    assert calls(hang_of(tmp_path, code))[1:] == ["stuck", "<module>"]
    assert "in child" not in (tmp_path / "node/rank0.err").read_text()


def test_a_loop_in_another_thread_is_shown_apart(tmp_path):
    code = "def train(): ping(); ping(); stuck()\nstart_threads(1); threading.Thread(target=train).start(); waiting()"
    shown = calls(hang_of(tmp_path, code))
    assert shown[1:6] == ["waiting", "<module>", "and in the thread that pings:", "stuck", "train"]
    assert "idle" not in shown


def test_a_script_whose_path_looks_like_start_up_code(tmp_path):
    directory = tmp_path / "supervisor" / "runpy"
    directory.mkdir(parents=True)
    assert calls(hang_of(directory, "ping(); ping(); stuck()", "--no-fork"))[1:] == ["stuck", "<module>"]
