"""Each store's client has its own ways, and none of them changes what is read."""

import gzip
import io
from urllib.parse import urlsplit

import fsspec
import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.storage import clients, fs
from tests.buckets import gcs_server, s3_server
from tests.storage.servers import Hub, serving
from tests.support import take, write_array_record
from tests.text.texts import jsonl, numbered, one_pass, texts

MASKED = {
    "/a.ds": np.arange(1, 33, dtype=np.uint16).tobytes(),
    "/a.ds.index": np.array([16, 32], np.uint64).tobytes(),
    "/a.ds.loss": bytes([0] * 12 + [1] * 4) * 2,
}


def batches(mixture, **options):
    options = {"global_batch_size": 2, "seq_len": 16, "prefetch": 0, **options}
    return iter(grainmix.Loader(mixture, **options))


def targets(mixture):
    with batches(mixture, shuffle=False) as iterator:
        return np.count_nonzero(next(iterator)["targets_segmentation"])


@pytest.mark.parametrize("failures", [0, 2, 5])
def test_a_busy_server_does_not_drop_a_loss_mask(site, failures):
    site.files, left = MASKED, [503] * failures
    site.refuse = lambda request: request.path.endswith(".loss") and left and left.pop()
    assert (targets({"a": f"{site.url}/a.ds"}), left) == (8, [])


@pytest.mark.parametrize(
    ("status", "words"), [(503, r"503.*a\.ds\.loss.* in 4 tries"), (403, r"a\.ds\.loss is denied")]
)
def test_a_sidecar_is_absent_only_if_the_store_says_so(site, status, words):
    site.files = MASKED
    site.refuse = lambda request: request.path.endswith(".loss") and status
    with pytest.raises(GrainmixError, match=words):
        targets({"a": f"{site.url}/a.ds"})
    status = 404
    assert targets({"a": f"{site.url}/a.ds"}) == 30


def test_a_403_on_a_sidecar_names_the_sidecar_and_the_permission(bucket, caplog):
    folder = bucket.folder()
    for name, data in MASKED.items():
        bucket.put(folder + name, data)
    bucket.fault = lambda method, path: 403 if "a.ds.loss" in path else None
    with pytest.raises(
        GrainmixError, match=r"a\.ds\.loss is denied.*(s3:ListBucket|objects\.list)"
    ):
        targets({"a": f"{folder}/a.ds"})
    assert "Trying again" not in caplog.text


def test_a_signed_url_is_sent_as_it_was_typed_and_may_refuse_head(site):
    signed = "/x//%7Ea[1]*.jsonl?X-Amz-Credential=key%2F2026%2Fs3&X-Amz-Signature=a%2Bb%3D"
    site.files = {signed: jsonl(numbered(5))}
    site.refuse = lambda request: (request.command, request.path) != ("GET", signed) and 403
    assert len(set(texts(site.url + signed))) == 5


def test_each_sidecar_may_have_a_signature_of_its_own(site):
    site.files = {f"{name}?Signature={k}": data for k, (name, data) in enumerate(MASKED.items())}
    site.refuse = lambda r: r.path not in site.files and (403 if r.path in MASKED else 404)
    urls = [site.url + name for name in site.files]
    with pytest.raises(GrainmixError, match=r"a\.ds\.\w+ is denied.* the signed URL of each file"):
        targets({"a": urls[0]})
    assert targets({"a": {"path": urls}}) == 8


def test_a_public_file_is_read_from_a_store_that_may_not_be_listed(site, tmp_path):
    write_array_record(tmp_path / "a.array_record", numbered(5))
    site.files = {"/a.array_record": (tmp_path / "a.array_record").read_bytes()}
    site.refuse = lambda request: request.path not in site.files and 403
    assert len(set(texts(f"{site.url}/a.array_record"))) == 5


@pytest.mark.parametrize("query", ["sv=2026&sr=c&sig=x", "download=true"])
def test_a_query_that_is_not_for_one_file_also_serves_its_sidecars(site, query):
    site.files = MASKED
    site.refuse = lambda request: not request.path.endswith(f"?{query}") and 403
    assert targets({"a": f"{site.url}/a.ds?{query}"}) == 8


def test_urls_that_differ_only_in_their_queries_are_different_files(site):
    site.files = {f"/get?id={k}": jsonl([{"text": str(k)}]) for k in range(3)}
    found = texts({"path": [site.url + name for name in site.files], "format": "jsonl"})
    assert sorted(found) == ["0", "1", "2"]


def test_a_server_without_ranges_is_read_if_the_file_is_small(site, monkeypatch):
    site.files, site.has_ranges = {"/a.jsonl": jsonl(numbered(5000))}, False
    assert len(set(texts(f"{site.url}/a.jsonl"))) == 5000
    monkeypatch.setattr(clients, "_SMALL_BYTES", 1000)
    with pytest.raises(GrainmixError, match="ignores Range"):
        texts(f"{site.url}/a.jsonl")


def test_a_gzip_encoding_is_refused_by_name_for_data_and_read_for_a_mixture(site, caplog):
    site.headers = {"Content-Encoding": "gzip"}
    plain = {"/a.jsonl": jsonl(numbered(5)), "/mix.json": b'{"web": "a.jsonl"}'}
    site.files = {name: gzip.compress(data) for name, data in plain.items()}
    with pytest.raises(GrainmixError, match=r'"web".*a\.jsonl .*Content-Encoding: gzip'):
        next(iter(grainmix.mix(f"{site.url}/mix.json")))
    with gcs_server() as gcs:
        url = f"{gcs.url}/a.jsonl"
        stored = {"content_encoding": "gzip"}
        gcs.client.pipe_file(url, site.files["/a.jsonl"], fixed_key_metadata=stored)
        with pytest.raises(GrainmixError, match=r"a\.jsonl is served with Content-Encoding: gzip"):
            texts(url)
    assert "Trying again" not in caplog.text


def test_renewed_s3_credentials_are_picked_up_in_a_run(tmp_path, monkeypatch, quick_retries):
    def renew(key):
        text = f"[default]\naws_access_key_id={key}\naws_secret_access_key=made-up\n"
        (tmp_path / "credentials").write_text(text)

    with s3_server() as s3, monkeypatch.context() as patch:
        url = s3.put(f"{s3.url}/a.jsonl", jsonl([{"text": [n] * 16} for n in range(1, 3001)]))
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.delenv(name)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        s3.client.clear_instance_cache()
        s3.key_id = "FIRST"
        renew("FIRST")
        iterator = batches(one_pass(url), global_batch_size=100, shuffle=False, lanes=2)
        found = take(iterator, 1)
        s3.key_id = "SECOND"
        with pytest.raises(GrainmixError, match="is denied"):
            found.extend(iterator)
        renew("THIRD")
        s3.key_id = "THIRD"
        found.extend(iterator)
    assert sorted(n for batch in found for n in batch["inputs"][:, 0]) == list(range(1, 3001))


@pytest.fixture
def hub(monkeypatch, quick_retries):
    from huggingface_hub import constants, file_download, get_session

    def stay_local(request):
        if urlsplit(str(request.url)).hostname != "127.0.0.1":
            pytest.fail(f"a request was about to go to {request.url}")
        return request

    if hooks := getattr(session := get_session(), "event_hooks", None):
        monkeypatch.setitem(hooks, "request", [stay_local, *hooks["request"]])
    else:  # before huggingface-hub 1.0, each thread has a session of requests
        send = type(session).send
        monkeypatch.setattr(type(session), "send", lambda s, r, **k: send(s, stay_local(r), **k))
    with serving(Hub) as running:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"token": "made-up"})
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, running.url)
        for module in constants, file_download:  # older releases have a copy in the second
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        clients._hub.cache_clear()
        yield running
        clients._hub.cache_clear()


DATASET = "hf://datasets/me/data"


def npy(first, rows=4000):
    """Row n holds 1,024 times the id `first + n`."""
    np.save(
        file := io.BytesIO(),
        np.arange(first, first + rows, dtype="u2").repeat(1024).reshape(rows, -1),
    )
    return file.getvalue()


def test_a_record_on_the_hub_costs_its_own_bytes_and_no_api_call(hub):
    hub.files = {"a" * 40: {"ids.npy": npy(1)}}
    with batches({"a": f"{DATASET}/*.npy"}, seq_len=1024) as iterator:
        take(iterator, 20)
    reads = [size for _, path, size in hub.log if "/resolve/" in path]
    assert len(reads) > 30
    assert np.median(reads) == 2048
    assert len(hub.log) - len(reads) < 20


def test_a_run_stays_on_its_commit_and_the_next_run_sees_the_new_one(hub):
    def ids(iterator):
        return sorted(n for batch in iterator for n in batch["inputs"][:, 0])

    hub.files = {"a" * 40: {"0.npy": npy(1, 100)}}
    options = {"seq_len": 1024, "global_batch_size": 10}
    running = batches(one_pass(f"{DATASET}/*.npy"), **options)
    first = next(running)
    assert running.origins()[0].file == f"{DATASET}@{'a' * 40}/0.npy"
    hub.files["b" * 40] = {"0.npy": npy(1001, 50), "1.npy": npy(1051, 50)}
    assert fs.names(DATASET) == ["0.npy", "1.npy"]
    assert fs.read_bytes(f"{DATASET}/0.npy") == npy(1001, 50)
    assert ids([first, *running]) == list(range(1, 101))
    assert ids(batches(one_pass(f"{DATASET}/*.npy"), **options)) == list(range(1001, 1101))


def test_a_run_resumes_after_a_commit_that_left_its_files_alone(hub):
    hub.files = {"a" * 40: {"0.npy": npy(1, 100)}}
    first, second = (batches({"a": f"{DATASET}/*.npy"}, on_change="strict") for _ in range(2))
    next(first)
    hub.files["b" * 40] = {"0.npy": npy(1, 100), "README.md": b"new"}
    second.set_state(first.get_state())
    assert next(second)["inputs"].tolist() == next(first)["inputs"].tolist()


def test_a_gated_dataset_is_refused_at_once_and_read_once_it_is_open(hub):
    hub.files = {"a" * 40: {"a.jsonl": jsonl(numbered(3))}}
    hub.refuse = lambda request: "/resolve/" in request.path and 403
    with pytest.raises(GrainmixError, match="accept the terms"):
        texts(f"{DATASET}/a.jsonl")
    assert sum("/resolve/" in path for _, path, _ in hub.log) == 1
    hub.refuse = lambda request: None
    assert len(texts(f"{DATASET}/a.jsonl")) == 3
