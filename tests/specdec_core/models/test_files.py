import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import fetch, pinned
from specdec_core.settings import ModelSettings
from tests import families, tiny

NAME = "lab/tiny"


def get(model=NAME, *, weights=True, **settings):
    return fetch(ModelSettings(model=str(model), **settings), weights=weights)


@pytest.fixture
def sharded(tmp_path):
    tiny.build().save_pretrained(tmp_path / "sharded", max_shard_size="150KB")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "sharded")
    return tmp_path / "sharded"


def test_every_shard_is_downloaded_and_no_other_copy_of_the_weights(hub, sharded):
    shards = {path.name for path in sharded.glob("*.safetensors")}
    needed = {path.name for path in sharded.iterdir()}
    (sharded / "onnx").mkdir()
    for other in ("pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "onnx/config.json", "code.py"):
        (sharded / other).write_text(other)
    commit = hub.publish(NAME, sharded)

    checkpoint = get()

    assert len(shards) > 2
    assert {file for _, file in hub.downloads} == needed
    assert checkpoint.revision == commit
    assert checkpoint.weight_bytes == sum((sharded / shard).stat().st_size for shard in shards)


def test_an_index_of_shards_that_were_replaced_is_passed_over(sharded):
    index = (sharded / "model.safetensors.index.json").read_text()
    (sharded / "model.safetensors.index.json").write_text(index.replace("-of-0", "-of-1"))
    assert get(sharded).weight_files == tuple(sorted(sharded.glob("*.safetensors")))


@pytest.mark.parametrize("address", ["hf.co", "https://huggingface.co"])
def test_a_hub_id_may_start_with_the_hubs_address(hub, folder, address):
    commit = hub.publish(NAME, folder)
    assert get(f"{address}/{NAME}").revision == commit


def test_the_size_is_known_before_the_weights_are_downloaded(hub, folder):
    hub.publish(NAME, folder)
    assert get(weights=False).weight_bytes == (folder / "model.safetensors").stat().st_size
    assert (NAME, "model.safetensors") not in hub.downloads


def test_each_revision_finds_its_own_snapshot_online_and_offline(hub, folder, monkeypatch):
    old = hub.publish(NAME, folder, tag="v1")
    families.edit_json(folder / "config.json", max_position_embeddings=512)
    new = hub.publish(NAME, folder)
    expected = {None: (new, 512), "v1": (old, 1024), old: (old, 1024)}

    def found():
        checkpoints = {revision: get(revision=revision) for revision in expected}
        return {revision: (each.revision, each.context_length) for revision, each in checkpoints.items()}

    assert found() == expected
    hub.stop()
    assert found() == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert found() == expected


def test_a_cached_model_takes_one_request_and_a_pinned_one_none(hub, folder):
    hub.publish(NAME, folder)
    commit, before = get().revision, hub.num_requests
    assert get().revision == commit and hub.num_requests == before + 1
    assert get(revision=commit).revision == commit and hub.num_requests == before + 1


def test_a_mirror_that_names_a_commit_before_it_has_the_files_serves_those_that_it_has(hub, folder):
    commit = hub.publish(NAME, folder)
    hub.announced[NAME] = "f" * 40
    assert get().revision == commit
    hub.stop()
    assert get().revision == commit


def test_offline_the_snapshots_that_exist_are_named_and_none_is_guessed(hub, folder, monkeypatch):
    commit = hub.publish(NAME, folder)
    get(revision=commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=f"'main' of {NAME} is not in the cache, and HF_HUB_OFFLINE.*{commit}"):
        get()


def test_offline_a_cache_without_optional_files_is_enough(hub, folder):
    hub.publish(NAME, folder)
    (get().path / "generation_config.json").unlink()
    hub.stop()
    assert get().eos_token_ids == {tiny.EOS}


def test_an_interrupted_download_is_completed_or_reported(hub, sharded):
    hub.publish(NAME, sharded)
    shard = sorted(get().path.glob("*.safetensors"))[1]
    shard.unlink()
    get()
    assert shard.is_file()

    shard.unlink()
    hub.stop()
    with pytest.raises(ModelError, match=f"lacks 1 of its weight files, such as {shard.name}"):
        get()


def test_what_the_hub_will_not_give_is_explained(hub, folder):
    hub.publish(NAME, folder)
    hub.publish("lab/gated", folder)
    hub.gated.add("lab/gated")
    with pytest.raises(ModelError, match=r"lab/gated is gated.*HF_TOKEN"):
        get("lab/gated")
    with pytest.raises(ModelError, match="lab/typo is not a folder, and the hub has no such model"):
        get("lab/typo")
    with pytest.raises(ModelError, match="has no revision 'v9'"):
        get(revision="v9")
    hub.stop()
    with pytest.raises(ModelError, match="not in the cache, and the hub cannot be reached"):
        get()


def test_a_full_disk_is_reported_before_the_download(hub, folder, monkeypatch):
    hub.publish(NAME, folder)
    get(weights=False)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ModelError, match=r"needs 0\.4 MiB of disk"):
        get()


@pytest.mark.parametrize("name", ["./no/such/folder", "a b", "a/b/c", "~nobody-here/model"])
def test_a_name_that_is_no_folder_and_no_hub_id(hub, name):
    with pytest.raises(ModelError, match="neither a folder nor a hub id"):
        get(name)


def test_a_path_that_the_system_refuses(hub):
    with pytest.raises(ModelError, match="File name too long"):
        get("x" * 5000)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "cannot read config.json"),
        ("config.json", b"[]", "does not hold a JSON object"),
        ("model.safetensors", None, "Only safetensors weights"),
        ("model.safetensors", b"version https://git-lfs", "damaged or cut short"),
    ],
)
def test_a_damaged_folder(folder, file, content, message):
    (folder / file).unlink()
    if content:
        (folder / file).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        get(folder)


def test_a_folders_revision_follows_its_weights_and_not_its_place(folder, tiny_target, tiny_draft):
    assert get(folder).revision == get(tiny_target).revision != get(tiny_draft).revision


def test_a_pinned_model_is_found_again_without_the_hub_and_whatever_its_branch_does(hub, folder):
    commit = hub.publish(NAME, folder)
    settings = pinned(ModelSettings(model=NAME), get(weights=False))
    families.edit_json(folder / "config.json", max_position_embeddings=512)
    hub.publish(NAME, folder)
    assert fetch(settings).weight_files[0].is_file()

    num_requests = hub.num_requests
    assert fetch(settings).revision == commit
    assert hub.num_requests == num_requests


@pytest.mark.parametrize("layout", ["folder", "sharded"])
def test_only_the_files_that_transformers_would_load_are_weights(request, layout):
    folder = request.getfixturevalue(layout)
    own = tuple(sorted(folder.glob("*.safetensors")))
    shutil.copy(own[0], folder / "consolidated.safetensors")
    (folder / f"._{own[0].name}").write_bytes(b"\x00\x05\x16\x07" * 16)
    assert get(folder).weight_files == own

    families.edit_json(folder / "config.json", transformers_weights="consolidated.safetensors")
    assert get(folder).weight_files == (folder / "consolidated.safetensors",)


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_is_named_as_one_before_any_download(hub, folder, has_config):
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "base_model_name_or_path": "lab/base"})
    )
    if not has_config:
        (folder / "config.json").unlink()
    hub.publish(NAME, folder)
    for name in (folder, NAME):
        with pytest.raises(ModelError, match=r"is a LoRA adapter for lab/base.*merge_and_unload"):
            get(name)
    assert (NAME, "adapter_model.safetensors") not in hub.downloads


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llava", "text_config": {"model_type": "olmo2"}}, "whose olmo2 text model.*Name a text-only"),
        ({"model_type": "olmo2", "quantization_config": {"quant_method": "awq"}}, r"quantised weights \(awq\)"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_a_refused_model_costs_no_download_of_weights(hub, folder, changes, message):
    families.edit_json(folder / "config.json", **changes)
    hub.publish(NAME, folder)
    with pytest.raises(ModelError, match=message):
        get()
    assert (NAME, "model.safetensors") not in hub.downloads
