import pytest
from hypothesis import HealthCheck, settings

from tests.support import LAST_IDS, Corpus

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GRAINMIX_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def _own_ledger():
    """Keeps the records of fixtures with a wider scope, which are made before this one."""
    kept = set(LAST_IDS)
    yield
    LAST_IDS.clear()
    LAST_IDS.update(kept)


@pytest.fixture(autouse=True, scope="module")
def _ledger_of_the_module():
    yield
    LAST_IDS.clear()


@pytest.fixture
def corpus(tmp_path):
    return Corpus(tmp_path)
