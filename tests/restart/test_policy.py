"""The policy, and in-process restarts of a lone process."""

import weakref
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

from hyperpar import restart
from hyperpar.restart import Compose, FrozenState, Mode, Restart, RestartAbort, RetryController, Wrapper


def after(*history):
    return FrozenState(0, 4, iteration=len(history), history=tuple(Restart(*end) for end in history))


def test_a_state_is_read_only_and_has_defaults():
    state = FrozenState(rank=1, world_size=4)
    assert (state.active_rank, state.active_world_size, state.initial_rank, state.initial_world_size) == (1, 4, 1, 4)
    with pytest.raises(FrozenInstanceError):
        state.iteration = 1


@pytest.mark.parametrize(
    ("controller", "allowed", "refused", "limit"),
    [
        (RetryController(2), after((0,)), after((0,), (1,)), "max_iterations=2"),
        (RetryController(min_world_size=4), after(), FrozenState(0, 3), "min_world_size=4"),
        (RetryController(min_active_world_size=4), after(), replace(after(), active_world_size=3), "min_active_world"),
        (RetryController(max_failures=1), after(*[(0, True)] * 50, (1,)), after((0,), (1,)), "max_failures=1"),
        (RetryController(max_preemptions=0), after((0,)), after((0, True)), "max_preemptions=0"),
        (RetryController(max_failures=1, window_seconds=9), after((0,), (10,)), after((0,), (8,)), "within 9 s"),
    ],
)
def test_an_abort_says_which_limit_tripped(controller, allowed, refused, limit):
    controller.check(allowed)
    with pytest.raises(RestartAbort, match=limit):
        controller(refused)
    assert not issubclass(RestartAbort, Exception)


def test_the_back_off_doubles_and_starts_afresh():
    controller = RetryController(backoff_seconds=1, max_backoff_seconds=5)
    assert [controller.delay(after(*[(0,)] * count)) for count in range(6)] == [0, 0, 1, 2, 4, 5]
    assert controller.delay(after((0,), (0,), (0, False, 3600), (0,))) == 0


def test_rank_assignments_compose_from_the_right():
    assign = Compose(restart.ActiveWorldSizeDivisibleBy(2), restart.MaxActiveWorldSize(5), restart.ShiftRanks())
    states = [assign(FrozenState(rank, 8, lost_ranks=frozenset({1, 3}))) for rank in range(8)]
    assert [state.active_rank for state in states] == [0, None, 1, None, 2, 3, None, None]
    assert [state.mode for state in states[3:7:3]] == [Mode.TERMINATED, Mode.INACTIVE]


def test_steps_run_in_order_and_memory_is_released():
    calls, held = [], []

    def step(name):
        return lambda state: calls.append(f"{name} {state.iteration}")

    @Wrapper(initialize=Compose(step("second"), step("first")), finalize=step("finalize"), platform="numpy")
    def train(result):
        assert all(reference() is None for reference in held)
        activations = np.ones(10)
        held.append(weakref.ref(activations))
        if not restart.current_state().iteration:
            raise MemoryError
        return result, type(restart.current_state().fn_exception)

    assert train(5) == (5, MemoryError)
    assert calls == ["first 0", "second 0", "finalize 0", "first 1", "second 1"]


def test_a_permanent_failure_aborts_with_its_cause():
    with pytest.raises(RestartAbort, match="max_iterations=3") as abort:
        Wrapper(initialize=RetryController(3, backoff_seconds=0))(lambda: 1 / 0)()
    assert isinstance(abort.value.__cause__, ZeroDivisionError)


def test_initialize_may_restart_and_a_health_check_ends_the_process():
    assert Wrapper(initialize=lambda state: 1 / state.iteration and state)(restart.current_state)().iteration == 1
    with pytest.raises(ZeroDivisionError):
        Wrapper(health_check=lambda state: 1 / 0)(list)()
