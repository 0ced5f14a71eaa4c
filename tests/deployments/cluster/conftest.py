import pytest

from tests.deployments.cluster.harness import running_cluster


@pytest.fixture(scope="package")
def cluster():
    with running_cluster() as nodes:
        yield nodes
