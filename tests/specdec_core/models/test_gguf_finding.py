import shutil

import pytest
from huggingface_hub import constants

from deployments.api.common.errors import UnknownModel
from deployments.api.common.model import ServedModel
from specdec_core.errors import ModelError
from specdec_core.models import gguf_names, pairing
from specdec_core.models.checkpoint import fetch, pin_revision
from specdec_core.settings import ModelSettings
from tests import gguf_files, tiny

REPO = "lab/tiny-GGUF"
PARTS = [f"Q8_0/tiny-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def get(model, **settings):
    return fetch(ModelSettings(model=str(model), **settings))


@pytest.fixture(scope="module")
def published(tiny_target, tmp_path_factory):
    """As repositories are: several quantisations, a split one in a subfolder, a projector and a config."""
    folder, contents = tmp_path_factory.mktemp("gguf"), gguf_files.convert(tiny_target)
    contents.write(folder / "tiny.f16.gguf", "F16")
    contents.write(folder / "tiny-BF16.gguf", "BF16")
    (folder / "Q8_0").mkdir()
    contents.write(folder / "Q8_0/tiny-Q8_0.gguf", "Q8_0", split_max_tensors=8)
    (folder / "mmproj-tiny-F16.gguf").write_text("a projector")
    shutil.copy(f"{tiny_target}/config.json", folder)
    return folder


def test_a_file_is_the_same_model_as_its_original(published, tiny_target):
    checkpoint, original = get(published / "tiny.f16.gguf"), get(tiny_target)
    assert checkpoint.is_gguf and not original.is_gguf
    for field in ("family", "vocab_size", "num_parameters", "context_length"):
        assert getattr(checkpoint, field) == getattr(original, field)
    assert checkpoint.weight_bytes == (published / "tiny.f16.gguf").stat().st_size
    assert checkpoint.revision != get(published / "tiny-BF16.gguf").revision
    assert tiny.EOS in checkpoint.eos_token_ids


@pytest.mark.parametrize("name", [*PARTS, "Q8_0", ".:q8_0"])
def test_any_part_or_its_folder_names_a_split_model(published, name):
    assert get(f"{published}/{name}").weight_files == tuple(published / part for part in PARTS)


def test_a_missing_part_or_file_is_named(published, tmp_path):
    shutil.copy(published / PARTS[1], tmp_path)
    with pytest.raises(ModelError, match="lacks 2 of its weight files, such as tiny-Q8_0-00001-of-00003"):
        get(tmp_path)
    with pytest.raises(ModelError, match=r"There is no file .*typo\.gguf"):
        get(tmp_path / "typo.gguf")


def test_a_folder_with_one_model_needs_no_choice_and_safetensors_come_first(published, folder, tmp_path):
    for name in ("tiny.f16.gguf", "mmproj-tiny-F16.gguf"):
        shutil.copy(published / name, folder)
    (folder / "._tiny.f16.gguf").write_text("macOS's")
    assert not get(folder).is_gguf
    assert get(f"{folder}:F16").is_gguf
    (folder / "model.safetensors").unlink()
    assert get(folder).weight_files == (folder / "tiny.f16.gguf",)


def test_a_file_is_known_by_its_content_and_any_other_is_refused(published, tmp_path):
    assert get(shutil.copy(published / "tiny.f16.gguf", tmp_path / "sha256:0123")).is_gguf
    with pytest.raises(ModelError, match="is a file, and not a GGUF one"):
        get(published / "config.json")


@pytest.mark.parametrize(
    ("quant", "files"), [("F16", ["tiny.f16.gguf"]), ("bf16", ["tiny-BF16.gguf"]), ("Q8_0", PARTS)]
)
def test_a_quant_is_downloaded_alone_and_then_works_offline(hub, published, monkeypatch, caplog, quant, files):
    commit = hub.publish(REPO, published)
    checkpoint = get(f"{REPO}:{quant}")
    assert sorted(file for _, file in hub.downloads) == files
    assert checkpoint.revision == commit
    assert "No files matched" not in caplog.text

    hub.stop()
    assert get(f"{REPO}:{quant}").weight_files == checkpoint.weight_files
    assert get(checkpoint.weight_files[-1]).weight_files == checkpoint.weight_files  # a link in the cache
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert get(f"{REPO}:{quant}").weight_files == checkpoint.weight_files


def test_offline_a_quant_that_was_never_downloaded_is_reported(hub, published):
    hub.publish(REPO, published)
    get(f"{REPO}:F16")
    hub.stop()
    with pytest.raises(ModelError, match=r"such as tiny-BF16\.gguf\. The hub could not be reached"):
        get(f"{REPO}:BF16")


@pytest.mark.parametrize("name", [REPO, f"{REPO}:Q4_K_M", f"{REPO}:Q8", f"{REPO}:"])
def test_a_bare_repository_or_an_unknown_quant_lists_the_choices(hub, published, name):
    hub.publish(REPO, published)
    with pytest.raises(ModelError, match=f"{REPO}:QUANT, from: BF16, F16, Q8_0.$"):
        get(name)
    assert not any(file.endswith(".gguf") for _, file in hub.downloads)


def test_a_model_gets_the_nearest_mtp_side_file_and_goes_on_without_one_that_does_not_fit(hub, tmp_path):
    model, side_file = gguf_files.convert(gguf_files.original("qwen3_5")).split_mtp()
    (folder := tmp_path / "repository").mkdir()
    model.write(folder / "Qwen-Q4_0.gguf", "Q4_0")
    for quant in ("Q8_0", "BF16"):
        side_file.write(folder / f"mtp-Qwen-{quant}.gguf", quant)
    hub.publish(REPO, folder)
    assert get(f"{REPO}:Q4_0").has_mtp_head
    assert sorted(file for _, file in hub.downloads) == ["Qwen-Q4_0.gguf", "mtp-Qwen-Q8_0.gguf"]
    with pytest.raises(ModelError, match="holds a model's MTP layers alone"):
        get(folder / "mtp-Qwen-Q8_0.gguf")

    gguf_files.convert(gguf_files.original("qwen3_5_moe")).split_mtp()[1].write(folder / "mtp-Qwen-Q4_0.gguf")
    checkpoint = get(folder)
    assert not checkpoint.has_mtp_head and "without the MTP head in mtp-Qwen-Q4_0.gguf" in checkpoint.notes[0]
    assert not get((folder / "Qwen-Q4_0.gguf").rename(folder / "Another-Q4_0.gguf")).notes


def test_a_model_with_mtp_in_its_name_is_still_a_model():
    assert gguf_names.models_among(["Qwen3-MTP-Q4_0.gguf", "mmproj-F16.gguf"]) == ["Qwen3-MTP-Q4_0.gguf"]


def test_a_commit_is_pinned_with_no_weights_downloaded_and_outlives_a_push(hub, published, tiny_target):
    commit = hub.publish(REPO, published)
    settings = pin_revision(ModelSettings(model=f"{REPO}:F16"))
    assert settings.revision == commit and not hub.downloads
    hub.publish(REPO, tiny_target)
    assert fetch(settings).is_gguf
    assert pin_revision(ModelSettings(model=tiny_target)).revision is None


def test_a_quant_of_a_repository_without_gguf(hub, tiny_target):
    hub.publish("lab/tiny", tiny_target)
    with pytest.raises(ModelError, match="lab/tiny has no GGUF model"):
        get("lab/tiny:Q4_K_M")


NAMES = [
    "Qwen3-Q4_K_M.gguf",
    "Qwen3-Q4_K_M-00001-of-00002.gguf",
    "Qwen3-Q4_K_M-00002-of-00002.gguf",
    "Qwen3-UD-Q4_K_M.gguf",
    "Qwen3-UD-Q4_K_XL.gguf",
    "Qwen3.i1-IQ4_XS.gguf",
    "qwen3_q5_0.GGUF",
    "Q6_K/model.gguf",
    "Qwen3-BF16.gguf",
    "mmproj-F16.gguf",
    *(f"{kind}-Qwen3-Q4_K_M.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark")),
    "MTP/Qwen3-Q5_0-MTP.gguf",
    "Qwen3-F32-merge-Q2_K.gguf",
    "base-Q8_0.gguf",
    "chat-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("wanted", "name"),
    [
        ("q4_k_m", "Qwen3-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "Qwen3-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "Qwen3-UD-Q4_K_XL.gguf"),
        ("IQ4_XS", "Qwen3.i1-IQ4_XS.gguf"),
        ("Q5_0", "qwen3_q5_0.GGUF"),
        ("Q6_K", "Q6_K/model.gguf"),
        ("Q2_K", "Qwen3-F32-merge-Q2_K.gguf"),
        ("chat-Q8_0.gguf", "chat-Q8_0.gguf"),
    ],
)
def test_a_quant_names_one_file(wanted, name):
    assert gguf_names.choose(REPO, gguf_names.models_among(NAMES), wanted) == name


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        *((part, f"has no '{part}'") for part in ("Q4_K", "Q4_XS", "F16", "F32", "mmproj-F16.gguf")),
        ("Q8_0", "several Q8_0 files.*base-Q8_0.gguf, chat-Q8_0.gguf"),
    ],
)
def test_a_quant_is_never_guessed(wanted, message):
    with pytest.raises(ModelError, match=message):
        gguf_names.choose(REPO, gguf_names.models_among(NAMES), wanted)


@pytest.mark.parametrize(("share", "is_picked"), [(0.5, True), (0.6, False)])
def test_auto_goes_by_a_files_parameters_and_not_its_bytes(published, tiny_draft, monkeypatch, share, is_picked):
    target = get(published / PARTS[0])
    size = int(share * sum(weight.numel() for weight in tiny.build().parameters()))
    row = pairing.KnownDraft(model=tiny_draft, num_parameters=size, model_types=["llama"], vocab_size=tiny.VOCAB_SIZE)
    monkeypatch.setattr(pairing, "known_drafts", lambda: [row])
    assert pairing.choose_draft(target, "auto").model == (tiny_draft if is_picked else None)


def test_a_file_is_served_under_its_own_name_and_under_its_path(published):
    path = str(published / PARTS[1])
    model = ServedModel(ModelSettings(model=path))
    assert model.name == "tiny-Q8_0"
    model.check_name("tiny-Q8_0")
    model.check_name(path)
    with pytest.raises(UnknownModel):
        model.check_name("tiny")
