import pytest

from grainmix.storage import faults, files
from tests.buckets import gcs_server, s3_server


@pytest.fixture(scope="module", params=["s3", "gs"])
def store(request):
    with {"s3": s3_server, "gs": gcs_server}[request.param]() as running:
        yield running


@pytest.fixture
def bucket(store, monkeypatch):
    for module in (faults, files):
        monkeypatch.setattr(module, "RETRY_SECONDS", (0.001, 0.002, 0.004))
    yield store
    store.reset()
