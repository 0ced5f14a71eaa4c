import pytest

from tests.deployments.api.harness import ScriptedBackend, serving, serving_backend


@pytest.fixture(scope="session")
def scripted_service(tiny_target):
    with serving_backend(tiny_target, ScriptedBackend()) as served:
        yield served


@pytest.fixture
def scripted(scripted_service):
    """A service whose answer the test chooses."""
    scripted_service.forget_calls()
    scripted_service.backend.say("Hello")
    scripted_service.backend.ready = True
    return scripted_service


@pytest.fixture(scope="module")
def real(tiny_target, tiny_draft):
    with serving(tiny_target, tiny_draft) as served:
        yield served
