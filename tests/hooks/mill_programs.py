"""Programs that use the outside plugin, each run in a process of its own: `python mill_programs.py NAME`."""

import json
import os
import sys
from pathlib import Path

import mill
import numpy as np

import hyperpar as hp
from hyperpar.launchers import detect_launch
from hyperpar.runs import open_checkpoint
from hyperpar.storage import open_storage
from hyperpar.testing import check_platform

MATRIX = np.arange(15, dtype="float32").reshape(5, 3)
RUN = "silo://team/run"


def error_from(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except hp.HyperparError as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError(f"{function.__name__} raised nothing")


def scoreboard_at(step):
    scoreboard = mill.Scoreboard()
    scoreboard.enter("sums", step / 100, np.full(3, step))
    return scoreboard


def export_step(step):
    """Makes a checkpoint in the plugin's format, and returns its folder."""
    network = mill.Network({"w": mill.whole(MATRIX + step)})
    hp.save(f"native-{step}", {"model": network, "best": scoreboard_at(step)})
    hp.convert(f"native-{step}", f"sacks-{step}", to="sacks")
    return Path(f"sacks-{step}")


def write_foreign_run(location):
    """Leaves steps 10 and 20 as the imaginary trainer would, and a step 30 that its journal does not list."""
    run = open_storage(location)
    for step, folder in ((10, "monday"), (20, "tuesday"), (30, "wednesday")):
        run.child(folder).make()
        for file in export_step(step).iterdir():
            run.child(folder).publish(file.name, file.read_bytes())
    run.publish("journal.txt", b"20 tuesday\n10 monday\n")


def use_the_backend():
    tied = mill.whole(MATRIX.copy())
    network = mill.Network({"embedding": tied, "head": tied})
    platform = hp.init("mill", timeout=60)
    assert hp.get_platform(network) is platform
    assert "float32" in check_platform(platform, "conformance", model=network)


def use_the_kind_of_state():
    saved = scoreboard_at(3)
    saved.enter("spelling", 0.5, np.ones((2, 2), "float16"))
    hp.save("checkpoint", {"best": saved})
    assert hp.read("checkpoint")["best.predictions.sums"].tolist() == [3, 3, 3]

    fresh = mill.Scoreboard()
    assert hp.load("checkpoint", {"best": fresh})["best"] is fresh
    assert fresh.scores == {"sums": 0.03, "spelling": 0.5}
    assert fresh.predictions["sums"].tolist() == [3, 3, 3]
    assert fresh.predictions["spelling"].dtype == "float16"

    # A plugin's format does not record whose tensors it holds, so only the plain values grow from it.
    hp.convert("checkpoint", "sacks", to="sacks")
    assert "best.predictions.sums" in error_from(hp.load, "sacks", {"best": mill.Scoreboard()})
    assert hp.load("sacks", {"best": mill.Scoreboard()}, strict=False)["best"].scores == saved.scores


def use_the_format():
    tied = MATRIX.copy()
    state = {"w": tied, "alias": tied, "scalar": np.array(2.5), "empty": np.zeros((0, 2)), "epoch": 4, "key": b"\xff"}
    hp.save("native", state)
    assert hp.convert("native", "sacks", to="sacks").left_out == ["key"]

    columns = np.zeros((5, 2), "float32")
    target = {"w": hp.Sharded(columns, global_shape=(5, 3), offset=(0, 1)), "epoch": 0}
    assert hp.load("sacks", target, strict=False)["epoch"] == 4
    np.testing.assert_array_equal(columns, MATRIX[:, 1:])

    assert hp.convert("sacks/sacks.json", "back").source_format == "sacks"
    back = hp.read("back")
    for name in ("w", "alias", "scalar", "empty"):
        np.testing.assert_array_equal(back[name], state[name], strict=True)


def use_the_run_directory():
    write_foreign_run("run")
    np.testing.assert_array_equal(hp.read("run")["model.w"], MATRIX + 20)

    for sack in Path("run/tuesday").glob("*.sack"):
        sack.write_bytes(sack.read_bytes()[:-1])
    state = {"model": {"w": np.zeros_like(MATRIX)}, "best": scoreboard_at(0)}
    with hp.Checkpointer("run") as checkpoints:
        resumed = checkpoints.resume(state)
    assert (resumed.step, Path(resumed.path).name) == (10, "monday")
    np.testing.assert_array_equal(state["model"]["w"], MATRIX + 10)
    np.testing.assert_array_equal(state["best"].predictions["sums"], [10, 10, 10])


def use_the_storage():
    url = "silo://team/checkpoint"
    hp.save(url, {"w": MATRIX})
    assert error_from(hp.save, url, {"w": MATRIX}).startswith("AlreadyExistsError")
    hp.save_async(url, {"w": MATRIX + 1}, overwrite=True).result()
    np.testing.assert_array_equal(hp.load(url, {"w": np.zeros_like(MATRIX)})["w"], MATRIX + 1)
    assert os.listdir() == []

    # An outage must not look like a run that has no steps yet.
    os.environ["MILL_SILO"] = "unmounted"
    outage = error_from(lambda: hp.Checkpointer(RUN).resume({"w": np.zeros_like(MATRIX)}))
    assert outage.startswith("StorageError")
    assert "mount it" in outage


def use_the_launcher():
    launch = detect_launch({"MILL_SEAT": "south:a", "MILL_SEATS": "north:a,north:b,south:a", "MILL_PORT": "7000"})
    assert (launch.launcher, launch.rank, launch.world_size) == ("millrun", 2, 3)
    assert (launch.local_rank, launch.local_world_size) == (0, 1)
    assert launch.rendezvous() == ("north", 7000)
    assert "start the job with millrun" in error_from(detect_launch, {"MILL_SEAT": "south:a"})
    assert "MILL_PORT" in error_from(detect_launch({"MILL_SEAT": "north:a", "MILL_SEATS": "north:a"}).rendezvous)


def prepare_the_run():
    write_foreign_run(RUN)


def continue_the_run():
    platform = hp.init("mill", timeout=60)
    rank = platform.get_rank()
    weights = mill.dealt(np.zeros_like(MATRIX), rank, platform.get_world_size())
    state = {"model": mill.Network({"w": weights}), "best": scoreboard_at(0)}
    with hp.Checkpointer(RUN, keep=1) as checkpoints:
        resumed = checkpoints.resume(state)
        state = resumed.state
        report = {
            "launcher": detect_launch().launcher,
            "resumed": [resumed.step, resumed.path],
            "rows": {offset[0]: piece[0].tolist() for offset, piece in weights.pieces.items()},
            "scores": dict(state["best"].scores),
        }
        for step in (21, 22):
            for piece in weights.pieces.values():
                piece += 1
            state["best"].enter("spelling", step / 100, np.arange(step))
            checkpoints.save(step, state)
    print(json.dumps(report))


def check_the_continued_run():
    assert open_checkpoint(RUN).metadata.format == "hyperpar"
    state = {"model": {"w": np.zeros_like(MATRIX)}, "best": mill.Scoreboard()}
    with hp.Checkpointer(RUN) as checkpoints:
        assert checkpoints.resume(state).step == 22
    np.testing.assert_array_equal(state["model"]["w"], MATRIX + 22)
    assert state["best"].scores == {"sums": 0.2, "spelling": 0.22}
    np.testing.assert_array_equal(state["best"].predictions["sums"], [20, 20, 20])
    np.testing.assert_array_equal(state["best"].predictions["spelling"], np.arange(22))
    print(json.dumps(open_storage(RUN).names()))


def name_the_winners():
    """Says whose format, kind of state and run directory is used where the plugin and a rival both apply."""
    Path("sacks").mkdir()
    Path("sacks/sacks.json").write_text('{"sacks": {}, "values": {"owner": "mill"}, "step": null}')
    hp.save("checkpoint", {"best": scoreboard_at(1)})
    for owner in ("mill", "rival"):
        hp.save(f"run/{owner}", {"owner": owner})
    Path("run/journal.txt").write_text("5 mill\n")
    with hp.Checkpointer("run") as checkpoints:
        resumed = checkpoints.resume({"owner": ""})
    winners = {
        "format": hp.read("sacks")["owner"],
        "kind of state": "mill" if "best.scores.sums" in hp.read("checkpoint") else hp.read("checkpoint")["best.owner"],
        "run directory": resumed.state["owner"],
        "latest step": hp.read("run")["owner"],
    }
    print(json.dumps(winners))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
