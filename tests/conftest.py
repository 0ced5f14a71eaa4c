import gc
import os
import signal
from contextlib import ExitStack

import hypothesis
import pytest

from deployments.local import ray_environment
from deployments.service import serve_patches
from tests import devices, ray_home, tiny

if not devices.HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when imported, which the first model of transformers does

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Whichever test starts Ray, and on whatever machine, it contacts no other. This runs before Ray is imported."""
    ray_environment.keep_ray_local()
    os.environ.update(serve_patches.CLUSTER_ENV)
    stack = ExitStack()
    stack.enter_context(ray_home.moved_home(stack.enter_context(ray_home.home_for_ray())))
    config.add_cleanup(stack.close)
    config.add_cleanup(gc.unfreeze)  # an embedded service freezes what was imported, and Triton would report leaks


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share a service stay in one process: those of a file, and all of those on the three-node cluster."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            group = "cluster" if item.path.parent.name == "cluster" else item.path.stem
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    """The folder of a tiny Llama with a byte tokenizer."""
    return tiny.save(tiny.build(), tmp_path_factory.mktemp("tiny-target"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    """The folder of a disturbed copy of `tiny_target`."""
    return tiny.save(tiny.disturbed(tiny.build()), tmp_path_factory.mktemp("tiny-draft"))
