import hypothesis
import pytest

from tests import tiny

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    """The folder of a tiny Llama with a byte tokenizer."""
    return tiny.save(tiny.build(), tmp_path_factory.mktemp("tiny-target"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    """The folder of a disturbed copy of `tiny_target`."""
    return tiny.save(tiny.disturbed(tiny.build()), tmp_path_factory.mktemp("tiny-draft"))
