"""A rank's helpers sit through a notice, and can still be ended. Each script leads a process group of its own."""

import signal
import sys

import psutil
import pytest

from tests.support.jobs import is_alive, wait_until
from tests.support.noticed import run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="helpers are shielded only on Linux")


def printed(directory, code, status=0):
    ended = run_script(directory, code)
    assert (ended.returncode, ended.stderr) == (status, "")
    return ended.stdout.split()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_helpers_from_before_and_after_survive_every_notice_and_obey_their_parent(tmp_path, method):
    code = f"""
    def run_program():
        program = subprocess.Popen(["sleep", "600"])
        program.terminate()
        return program.wait()

    if __name__ == "__main__":
        hp.init("numpy")
        context = multiprocessing.get_context({method!r})
        early = context.Pool(1)
        early_pid = early.apply(os.getpid)
        with hp.Checkpointer("run", on_sigterm="continue") as run, context.Manager() as manager, early:
            run.maybe_save(1, {{}})
            shared = manager.list([7])
            starting = context.Process(target=time.sleep, args=(600,))
            starting.start()
            notices = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
            for notice in notices:
                os.killpg(0, notice)
            time.sleep(0.2)
            print(early.apply(os.getpid) == early_pid, shared[0], starting.is_alive(), early.apply(run_program))
            starting.terminate()
            starting.join()
            # The helper ends by the notice that it handled first, which may be any of them.
            print(-starting.exitcode in notices, run.maybe_save(2, {{}}))
    """
    assert printed(tmp_path, code) == ["True", "7", "True", "-15", "True", "True"]


def test_a_parent_can_end_any_child_while_it_listens(tmp_path):
    code = """
    context = multiprocessing.get_context("fork")

    def status(end, work):
        has_started = context.Event()
        child = context.Process(target=lambda: work(has_started.set))
        child.start()
        has_started.wait()
        end(child)
        child.join()
        return child.exitcode

    def idle(started): started(); time.sleep(600)
    def own_group(started): os.setsid(); idle(started)
    def own_handler(started): signal.signal(signal.SIGTERM, lambda *_: os._exit(5)); idle(started)
    def stuck(started): started(); sum(range(10**15))
    def suicidal(started): started(); os.kill(os.getpid(), signal.SIGTERM); time.sleep(600)

    with hp.Checkpointer("run"):
        print(status(lambda child: child.terminate(), idle))
        print(status(lambda child: os.kill(child.pid, signal.SIGTERM), idle))
        print(status(lambda child: os.killpg(child.pid, signal.SIGTERM), own_group))
        print(status(lambda child: None, suicidal))
        print(status(lambda child: child.terminate(), own_handler))
        print(status(lambda child: (time.sleep(0.5), child.terminate()), stuck))
        program = subprocess.Popen(["sleep", "600"])
        program.terminate()
        print(program.wait())
        if not (bare := os.fork()):
            time.sleep(600)
        os.kill(bare, signal.SIGTERM)
        print(os.waitstatus_to_exitcode(os.waitpid(bare, 0)[1]))
    """
    assert printed(tmp_path, code) == ["-15", "-15", "-15", "-15", "5", "-9", "-15", "-15"]


@pytest.mark.parametrize("ending", ["child.terminate()", "os.killpg(0, signal.SIGTERM)"])
def test_a_child_that_misses_the_first_request_still_ends_by_sigterm(tmp_path, ending):
    code = f"""
    from hyperpar.notices.shield import LOWER

    def miss_one_and_sleep():
        signal.pthread_sigmask(signal.SIG_BLOCK, [LOWER])
        is_ready.set()
        signal.sigwait([LOWER])
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [LOWER])
        time.sleep(600)

    context = multiprocessing.get_context("fork")
    is_ready = context.Event()
    with hp.Checkpointer("run", on_sigterm="continue") as run:
        run.maybe_save(1, {{}})
        child = context.Process(target=miss_one_and_sleep)
        child.start()
        is_ready.wait()
        {ending}
        run.maybe_save(2, {{}})
    child.join(30)
    print(child.exitcode)
    child.kill()
    """
    assert printed(tmp_path, code) == ["-15"]


def test_a_notice_is_not_lost_if_the_shield_comes_down_within_its_handler(tmp_path):
    code = """
    from hyperpar.notices.shield import LOWER

    def handle_late():
        handler = signal.getsignal(signal.SIGTERM)
        signal.raise_signal(LOWER)
        handler(signal.SIGTERM, None)

    with hp.Checkpointer("run"):
        child = multiprocessing.get_context("fork").Process(target=handle_late)
        child.start()
        child.join()
    print(child.exitcode)
    """
    assert printed(tmp_path, code) == ["-15"]


@pytest.mark.parametrize(
    ("ending", "status"),
    [("run.maybe_save(2, {})", 143), ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL)],
)
def test_helpers_that_had_a_notice_end_with_their_parent(tmp_path, ending, status):
    code = f"""
    run = hp.Checkpointer("run")
    run.maybe_save(1, {{}})
    for daemon in (True, False):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=daemon)
        child.start()
        print(child.pid, flush=True)
    os.killpg(0, signal.SIGTERM)
    {ending}
    """
    pids = list(map(int, printed(tmp_path, code, status)))
    assert len(pids) == 2
    wait_until(lambda: not any(is_alive(process) for process in psutil.process_iter() if process.pid in pids), 20)


def test_helpers_have_no_shield_unless_a_checkpointer_listens(tmp_path):
    code = """
    def start():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True)
        child.start()
        return child

    def status_after_a_strangers_sigterm(child):
        while child.exitcode is None:
            subprocess.run(["sh", "-c", f"kill {child.pid}"], check=True)
            child.join(0.1)
        return child.exitcode

    handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
    print(set(handled) <= {signal.SIGINT}, os.kill is sys.modules["posix"].kill)
    print(status_after_a_strangers_sigterm(start()))
    with hp.Checkpointer("run", on_sigterm=None):
        print(status_after_a_strangers_sigterm(start()))
    with hp.Checkpointer("run"):
        outliving = start()
    print(status_after_a_strangers_sigterm(outliving), status_after_a_strangers_sigterm(start()))
    """
    assert printed(tmp_path, code) == ["True", "True", "-15", "-15", "-15", "-15"]


def test_a_busy_helper_is_shielded_again_by_the_next_checkpointer(tmp_path):
    code = """
    with hp.Checkpointer("run"):
        pool = multiprocessing.get_context("fork").Pool(1)
        pid = pool.apply(os.getpid)
        os.kill(pid, signal.SIGSTOP)
    with hp.Checkpointer("run", on_sigterm="continue") as run, pool:
        os.kill(pid, signal.SIGCONT)
        for step in (1, 2, 3):
            pool.apply(os.getpid)
            run.maybe_save(step, {})
        os.killpg(0, signal.SIGTERM)
        print(pool.apply_async(os.getpid).get(20) == pid, run.maybe_save(4, {}))
    """
    assert printed(tmp_path, code) == ["True", "True"]


def test_a_fork_server_that_cannot_be_shielded_is_reported(tmp_path):
    code = "from multiprocessing import forkserver\nforkserver.ensure_running()\nhp.Checkpointer('run').close()"
    assert "make the Checkpointer before any worker process is started" in run_script(tmp_path, code).stderr
