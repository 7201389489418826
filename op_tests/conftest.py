import os
import shutil
import tempfile

import backends
import hypothesis
import pytest
from tiny import Tiny

DAY = 86400  # seconds

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """One throwaway cache for the run, which the workers of pytest-xdist inherit."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of a GPU
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # a worker's idle threads would spin on another's core
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > DAY:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(DAY)  # httpcore2 2.19.1 overflows on a wait of over 24 days
    if not hasattr(config, "workerinput"):
        for name in ("AITER_LITE_PREBUILT", "AITER_LITE_NO_JIT", "AITER_LITE_LAUNCHER", "GPU_ARCHS"):
            os.environ.pop(name, None)
        os.environ["AITER_LITE_CACHE"] = cache = tempfile.mkdtemp(prefix="aiter_lite-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


@pytest.fixture(scope="session", params=backends.parameters())
def backend(request):
    return request.param


@pytest.fixture
def cold(tmp_path):
    """A tiny module with an empty cache."""
    module = Tiny(tmp_path)
    yield module
    module.release()


@pytest.fixture(scope="session")
def warm_cache(tmp_path_factory):
    module = Tiny(tmp_path_factory.mktemp("warm"))
    module.prewarm()
    return module.cache


@pytest.fixture
def warm(cold, warm_cache):
    """With a copy of a cache that was prewarmed under another path, by the same compiler."""
    shutil.copytree(warm_cache, cold.cache, copy_function=shutil.copy)
    return cold
