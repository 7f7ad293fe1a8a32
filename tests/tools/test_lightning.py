"""What Lightning writes in one process. Its own optimizers, at the end of training, are the oracle."""

import argparse
import shutil

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

import hyperpar as hp
from hyperpar.errors import DamagedError, MismatchError
from tests.support.their_runs import check_left_untouched, names_read_without_frameworks

EPOCH_BATCHES = 4
LAST_STEP = 6


class Module(lightning.LightningModule):
    def __init__(self, choose=list, make=torch.optim.AdamW):
        super().__init__()
        self.save_hyperparameters({"options": argparse.Namespace(width=3)}, logger=False)
        self.second = torch.nn.Linear(3, 3)
        self.norm = torch.nn.BatchNorm1d(3)
        self.first = torch.nn.Linear(3, 3)
        self.optimizer = make(choose(list(self.parameters())), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def training_step(self, batch):
        return self.first(self.norm(self.second(batch))).sub(batch).square().mean()

    def configure_optimizers(self):
        return [self.optimizer], [{"scheduler": self.scheduler, "interval": "step"}]

    def state(self):
        return {"model": self, "optimizer": self.optimizer, "scheduler": self.scheduler}


class Adversaries(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = torch.nn.Linear(3, 1)
        self.critic_optimizer = torch.optim.SGD(self.critic.parameters(), 0.1, momentum=0.9)

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch) + self.critic(batch).mean())
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [self.optimizer, self.critic_optimizer]


def fit(module, directory, logger=False, callbacks=(), plugins=None, **options):
    callback = ModelCheckpoint(directory, **{"every_n_train_steps": 2, "save_top_k": -1, **options})
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    extras = {"callbacks": [*callbacks, callback], "plugins": plugins, "logger": logger}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=LAST_STEP, **extras, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(2 * EPOCH_BATCHES, 3), batch_size=2))
    return module


def assert_alike(module, trained):
    def contents(own):
        slots = {name: own.optimizer.state.get(parameter, {}) for name, parameter in own.named_parameters()}
        return own.state_dict(), slots, own.optimizer.param_groups[0]["lr"], own.scheduler.last_epoch

    torch.testing.assert_close(contents(module), contents(trained), rtol=0, atol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lightning")
    return directory, fit(Module(), directory)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


def test_a_resume_gets_everything_and_lists_the_pickled_object(trained):
    module = Module()
    resumed = hp.Checkpointer(trained[0]).resume(module.state())
    assert resumed.step == LAST_STEP
    assert_alike(module, trained[1])
    assert "argparse.Namespace" in str(resumed.report.notes)
    assert "optimizer.exp_avg.first.weight" in names_read_without_frameworks(trained[0])


def test_their_files_are_left_untouched(run):
    check_left_untouched(run, Module().state(), LAST_STEP)


@pytest.mark.parametrize(("step", "epoch", "batches"), [(2, 0, 2), (4, 1, 0), (6, 1, 2)])
def test_the_position_in_the_data(trained, step, epoch, batches):
    (path,) = trained[0].glob(f"*step={step}.ckpt")
    stored = hp.read(path)
    assert (stored["step"], stored["data.epoch"], stored["data.batches"]) == (step, epoch, batches)


def test_lightnings_own_names_still_load_and_have_the_step(trained, tmp_path):
    (path,) = trained[0].glob(f"*step={LAST_STEP}.ckpt")
    module = Module()
    state = {"state_dict": module, "optimizer_states": [module.optimizer], "lr_schedulers": [module.scheduler]}
    start = hp.StartingPoint(path, everything=True, strict=False)
    assert hp.Checkpointer(tmp_path).resume(state, start=start).step == LAST_STEP
    assert_alike(module, trained[1])
    assert hp.read(path)["global_step"] == LAST_STEP
    hp.convert(path, tmp_path / "converted")
    assert torch.equal(
        hp.load(tmp_path / "converted", {"state_dict": Module()})["state_dict"].first.bias, module.first.bias
    )
    assert "first.weight" in hp.convert(path, tmp_path / "weights", to="hf", select="state_dict").tensors


def in_two_groups(parameters):
    return [{"params": parameters[-2:]}, {"params": parameters[:2], "lr": 0.01}]


@pytest.mark.parametrize(
    "options", [{"choose": in_two_groups}, {"choose": lambda parameters: parameters[-2:]}, {"make": torch.optim.SGD}]
)
def test_the_same_program_resumes_whatever_its_groups(options, tmp_path):
    trained_module = fit(Module(**options), tmp_path)
    module = Module(**options)
    hp.Checkpointer(tmp_path).resume(module.state())
    assert_alike(module, trained_module)


def test_an_order_that_could_mean_two_things_is_refused(tmp_path):
    def swap_layers(parameters):
        return [*parameters[-2:], *parameters[2:-2], *parameters[:2]]

    trained_module = fit(Module(swap_layers), tmp_path)
    module = Module(swap_layers)
    with pytest.raises(MismatchError, match=r"second\.weight, but this optimizer has first\.weight"):
        hp.Checkpointer(tmp_path).resume(module.state())
    resumed = hp.Checkpointer(tmp_path).resume(module.state(), ignore="optimizer")
    module.optimizer.load_state_dict(torch.load(resumed.path, weights_only=False)["optimizer_states"][0])
    assert_alike(module, trained_module)


def test_several_optimizers(tmp_path):
    trained_module = fit(Adversaries(), tmp_path)
    module = Adversaries()
    hp.Checkpointer(tmp_path).resume({"model": module, "optimizers": module.configure_optimizers()})
    assert_alike(module, trained_module)
    states = [own.critic_optimizer.state_dict()["state"] for own in (module, trained_module)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_the_folders_of_a_logger_lead_to_its_last_version(tmp_path):
    fit(Module(), None, CSVLogger(tmp_path))
    last = fit(Module(), None, CSVLogger(tmp_path))
    for directory in (tmp_path, tmp_path / "lightning_logs", tmp_path / "lightning_logs" / "version_1"):
        module = Module()
        hp.Checkpointer(directory).resume(module.state())
        assert_alike(module, last)


def test_names_without_a_step_and_copies_of_the_weights(tmp_path):
    trained_module = fit(Module(), tmp_path, filename="mine", every_n_train_steps=1)
    fit(Module(), tmp_path, save_weights_only=True)
    module = Module()
    assert hp.Checkpointer(tmp_path).resume(module.state()).step == LAST_STEP
    assert_alike(module, trained_module)


def test_a_damaged_file_is_passed_over_aloud(run, caplog):
    (path,) = run.glob(f"*step={LAST_STEP}.ckpt")
    path.write_bytes(path.read_bytes()[:2000])
    shutil.copy(path, run / "last.ckpt")
    assert hp.Checkpointer(run).resume(Module().state()).step == 4
    assert path.name in caplog.text
    assert "last.ckpt" in caplog.text
    for other in run.glob("epoch*"):
        other.unlink()
    with pytest.raises(DamagedError, match=r"last\.ckpt"):
        hp.Checkpointer(run).resume(Module().state())


def test_pretrained_weights_are_no_run(tmp_path):
    fit(Module(), tmp_path, filename="pretrained", save_weights_only=True, save_top_k=1)
    assert hp.Checkpointer(tmp_path).resume(Module().state()).step is None
    assert "state_dict.first.weight" in list(hp.read(tmp_path / "pretrained.ckpt"))


def test_training_continues_from_the_trained_weights_rather_than_their_average(tmp_path):
    torch.manual_seed(0)
    unaveraged = fit(Module(), tmp_path / "plain")
    torch.manual_seed(0)
    averaged = fit(Module(), tmp_path / "averaged", callbacks=[EMAWeightAveraging(decay=0.5)])
    module = Module()
    resumed = hp.Checkpointer(tmp_path / "averaged").resume(module.state())
    assert_alike(module, unaveraged)
    assert "their average is trainer.state_dict" in str(resumed.report.notes)
    assert hp.read(resumed.path)["trainer.state_dict.first.weight"].tolist() == averaged.first.weight.tolist()


def test_slashes_in_the_names_of_metrics_make_folders(tmp_path):
    trained_module = fit(Module(), tmp_path, filename="{epoch}-{val/loss:.2f}-{val/top/one:.2f}")
    assert all(path.is_dir() for path in tmp_path.iterdir())
    module = Module()
    assert hp.Checkpointer(tmp_path).resume(module.state()).step == LAST_STEP
    assert_alike(module, trained_module)


def test_a_file_from_before_zip_files_and_loops(trained, tmp_path):
    (path,) = trained[0].glob(f"*step={LAST_STEP}.ckpt")
    contents = torch.load(path, weights_only=False)
    del contents["loops"]
    torch.save(contents, tmp_path / "epoch=1.ckpt", _use_new_zipfile_serialization=False)
    module = Module()
    assert hp.Checkpointer(tmp_path).resume(module.state()).step == LAST_STEP
    assert_alike(module, trained[1])


def test_the_loss_scale_of_float16(tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    fit(Module(), tmp_path, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    restored = torch.amp.GradScaler("cpu")
    hp.Checkpointer(tmp_path).resume(Module().state() | {"scaler": restored})
    assert restored.state_dict() == scaler.state_dict()
