import pytest

from tests.deployments.service.scripted import Site


@pytest.fixture
async def site():
    site = Site()
    yield site
    await site.close()
