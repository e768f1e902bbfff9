import pytest
from sortedcontainers import SortedDict

from grainmix import credentials
from grainmix.storage import faults
from tests.buckets import gcs_server, s3_server
from tests.storage.servers import serving


@pytest.fixture(scope="module", params=["s3", "gs"])
def store(request):
    with {"s3": s3_server, "gs": gcs_server}[request.param]() as running:
        yield running


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(faults, "RETRY_SECONDS", (0.001, 0.002, 0.004))


@pytest.fixture
def bucket(store, quick_retries):
    yield store
    store.reset()


@pytest.fixture
def forget_secrets(monkeypatch):
    """Call it to stand for a new process."""

    def forget():
        monkeypatch.setattr(credentials, "_held", SortedDict())
        credentials.held.cache_clear()

    yield forget
    credentials.held.cache_clear()


@pytest.fixture
def site(quick_retries, forget_secrets):
    forget_secrets()
    with serving() as running:
        yield running
