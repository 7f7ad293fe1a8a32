"""Every file of a model's directory, and a safetensors file's metadata, is carried or listed."""

import json

import fsspec
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import hyperpar as hp
from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.huggingface.assets import MAX_FOLDER_BYTES
from hyperpar.rules import Cast, Rename
from tests.support.runs import command

WEIGHTS = {"layer.weight": np.ones((2, 2), "float32")}
CARRIED = [
    "config.json", "generation_config.json", "preprocessor_config.json", "tokenizer.json", "entity_vocab.json",
    "dict.txt", "helpers.py", "README.md", "LICENSE", ".gitattributes", "modules.json", "1_Pooling/config.json",
    "config_sentence_transformers.json", "additional_chat_templates/rag.jinja", "scheduler/scheduler_config.json",
]  # fmt: skip
LISTED = ["mm_projector.bin", "results.csv", ".cache/download.lock", "1_Pooling/notes.csv", "images/logo.png"]


def write_files(folder, names, text="{}"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    write_files(folder, [*CARRIED, *LISTED, "._config.json", "2_Dense/config.json"])
    save_file(WEIGHTS, folder / "model.safetensors", {"format": "pt", "author": "Ada"})
    save_file(WEIGHTS, folder / "2_Dense/model.safetensors")
    return folder


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("to", ["hyperpar", "hf", "dcp", "mindspore"])
def test_each_file_is_carried_or_listed(model, tmp_path, to, is_given):
    hp.save(tmp_path / "own", WEIGHTS)
    source, assets = (tmp_path / "own", model) if is_given else (model, None)
    result = hp.convert(source, tmp_path / "out", to=to, assets=assets)
    notes = "\n".join(result.notes)
    for name in ("mm_projector.bin", "results.csv", ".cache", "1_Pooling/notes.csv", "images", "2_Dense"):
        assert name in notes
    if to == "mindspore":
        assert all(name in notes for name in CARRIED)
    else:
        assert set(result.assets) == set(CARRIED) <= files_in(tmp_path / "out")
        assert not any(name in notes for name in (*CARRIED, "additional_chat_templates"))
    assert ("author" in notes) == (to != "hf" and not is_given)


def test_an_inner_model_is_named_and_converts_by_itself(model, tmp_path):
    assert "2_Dense is not read" in command("verify", model).stdout
    assert "convert each into the export" in str(hp.convert(model, tmp_path / "out", to="hf").notes)
    (model / "2_Dense/config.json").write_text('{"_diffusers_version": "0.30.0"}')
    hp.convert(model / "2_Dense", tmp_path / "out/2_Dense", to="hf")
    assert files_in(tmp_path / "out/2_Dense") == {"config.json", "diffusion_pytorch_model.safetensors"}
    assert list(hp.read(tmp_path / "out/2_Dense")) == list(WEIGHTS)


def test_an_object_store_gets_nested_files(model, tmp_path):
    url = f"memory://{tmp_path.name}/out"
    hp.convert(model, url)
    assert fsspec.filesystem("memory").cat(f"{url}/additional_chat_templates/rag.jinja") == b"{}"
    assert hp.convert(url, tmp_path / "back", to="hf").assets == sorted(CARRIED)


def test_a_huge_file_is_listed_and_not_read(model, tmp_path):
    with open(model / "huge.model", "wb") as file:
        file.truncate(MAX_FOLDER_BYTES + 1)
    result = hp.convert(model, tmp_path / "out", to="hf")
    assert "huge.model is left out" in str(result.notes)
    assert "huge.model" not in result.assets


def test_files_beside_a_runs_steps(tmp_path):
    with hp.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(1, WEIGHTS)
        checkpoints.save(2, WEIGHTS)
    write_files(tmp_path / "run", ["config.json", "train.log"])
    result = hp.convert(tmp_path / "run", tmp_path / "out", to="hf")
    assert result.assets == ["config.json"]
    assert [note.rpartition(": ")[2] for note in result.notes] == ["train.log"]


def test_two_tokenizers_are_not_mixed(model, tmp_path):
    write_files(tmp_path / "given", ["tokenizer_config.json"])
    result = hp.convert(model, tmp_path / "out", to="hf", assets=tmp_path / "given")
    assert {"config.json", "tokenizer_config.json"} <= set(result.assets)
    for name in ("tokenizer.json", "additional_chat_templates/rag.jinja"):
        assert name not in result.assets
        assert name in str(result.notes)


def test_the_config_agrees_with_a_cast(model, tmp_path):
    config = {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}, "quantization_config": None, "n": 1e999}
    text = json.dumps(config).encode()
    (model / "config.json").write_bytes(b"\xef\xbb\xbf" + text)
    hp.convert(model, tmp_path / "same", to="hf")
    assert (tmp_path / "same/config.json").read_bytes() == text
    result = hp.convert(model, tmp_path / "cast", to="hf", rules=[Cast("*", "float16")])
    assert "is now float16" in str(result.notes)
    cast = config | {"torch_dtype": "float16", "text_config": {"dtype": "float16"}}
    assert json.loads((tmp_path / "cast/config.json").read_text()) == cast


@pytest.mark.parametrize("text", ["", "[1]", "{", '{"dtype": {}, "model_type": [], "vocab_size": "x", "auto_map": 1}'])
def test_an_odd_config_is_carried_as_it_is(model, tmp_path, text):
    (model / "config.json").write_text(text)
    result = hp.convert(model, tmp_path / "out", to="hf", rules=[Cast("*", "float16")])
    assert (tmp_path / "out/config.json").read_text() == text
    assert ("no JSON object" in str(result.notes)) == (not text.endswith("}"))


def test_the_metadata_of_every_shard_is_kept(tmp_path):
    for number in (1, 2):
        notes = {"author": "Ada", "part": str(number)}
        save_file({str(number): np.ones(1)}, tmp_path / f"model-0000{number}-of-00002.safetensors", notes)
    hp.convert(tmp_path, tmp_path / "out", to="hf")
    kept = safe_open(tmp_path / "out/model.safetensors", "np").metadata()
    assert kept == {"format": "pt", "author": "Ada", "part": "1", "part (model-00002-of-00002.safetensors)": "2"}


def test_a_tensor_called_metadata(tmp_path):
    hp.save(tmp_path / "own", {"__metadata__": np.arange(3)})
    hp.convert(tmp_path / "own", tmp_path / "native")
    with pytest.raises(UnsupportedFormatError, match="rename that with a rule"):
        hp.convert(tmp_path / "native", tmp_path / "out", to="hf", dry_run=True)
    hp.convert(tmp_path / "native", tmp_path / "out", to="hf", rules=[Rename("__metadata__", "other")])
    assert hp.read(tmp_path / "out")["other"].tolist() == [0, 1, 2]
