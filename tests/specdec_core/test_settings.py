"""A program that makes settings is refused what the config file is, in the same words."""

import dataclasses
import pickle
from pathlib import Path

import pytest

from deployments.settings.config import parse_config
from specdec_core.errors import ConfigError
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings


@pytest.mark.parametrize(
    ("section", "settings", "fields"),
    [
        ("speculation", SpeculationSettings, {"policy": "fixd"}),
        ("speculation", SpeculationSettings, {"min_depth": 3, "max_depth": 2}),
        ("speculation", SpeculationSettings, {"drafters": ["mpt"]}),
        ("speculation", SpeculationSettings, {"added_link_delay_ms": float("nan")}),
        ("batch", BatchSettings, {"max_sequences": 0}),
        ("batch", BatchSettings, {"max_sequence": 1}),
        ("target", ModelSettings, {"model": " "}),
        ("target", ModelSettings, {"model": "m", "gpu_memory_share": 2}),
    ],
)
def test_one_rule_holds_for_a_program_and_for_the_file(section, settings, fields):
    with pytest.raises(ConfigError) as in_program:
        settings(**fields)
    with pytest.raises(ConfigError) as in_file:
        parse_config({section: fields})
    assert str(in_file.value) == f"args: {section}.{in_program.value}"


def test_settings_stay_dataclasses_that_take_a_path_and_check_a_change():
    settings = ModelSettings(model=Path("models/small"))
    assert pickle.loads(pickle.dumps(settings)) == ModelSettings(model="models/small")
    with pytest.raises(ConfigError, match="num_threads: should be at least 1, not 0"):
        dataclasses.replace(settings, num_threads=0)
