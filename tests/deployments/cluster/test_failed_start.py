import shutil

import pytest

from specdec_core.errors import ModelError
from tests.deployments.cluster import harness

pytestmark = pytest.mark.ray


def test_a_model_that_fails_to_load_in_its_replica_gets_one_clear_message(cluster, tiny_target, tmp_path):
    folder = shutil.copytree(tiny_target, tmp_path / "model")
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3'))
    with pytest.raises(ModelError) as failure, cluster.serving(harness.service_args(str(folder), "none", tmp_path)):
        pass
    assert str(failure.value).startswith(f"{folder} lacks 9 of its weights")
    assert "\n" not in str(failure.value)
