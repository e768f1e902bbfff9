"""Passwords, tokens, signatures and a transform's arguments stay out of all that is written."""

import base64
import functools
import json
import logging
import traceback
from pathlib import Path

import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.credentials import public
from tests.support import plain, take
from tests.text.texts import jsonl

RECORDS = jsonl([{"text": [n] * 4} for n in range(1, 2001)])
OTHERS = jsonl([{"text": [n] * 4} for n in range(5001, 5100)])
URLS = {
    "password": "http://me:{secret}@{host}{path}",
    "token as user": "http://{secret}@{host}{path}",
    "signature": "http://{host}{path}?X-Amz-Date=1{secret}&X-Amz-Signature={secret}",
    "container": "http://{host}{path}?se=1{secret}&sr=c&sig={secret}",
    "unknown key": "http://{host}{path}?pass={secret}",
}


class Guarded:
    """The URLs of a site that serves only those who know its present secret."""

    def __init__(self, site, form):
        self.site, self.form, self.secret = site, form, "SECRET1"
        site.files, site.refuse = {"/a.jsonl": RECORDS, "/b.jsonl": OTHERS}, self.refuse

    def refuse(self, request):
        login = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic "))
        return self.secret not in f"{login} {request.path}" and 403

    def __call__(self, path="/a.jsonl"):
        return self.form.format(secret=self.secret, host=self.site.host, path=path)


@pytest.fixture(params=URLS)
def url(request, site):
    return Guarded(site, URLS[request.param])


def batches(mixture, **options):
    """Reads nothing in the background, where it would meet a secret that a test has revoked."""
    options |= {"prefetch": 0, "threads": 0}
    return iter(grainmix.Loader(mixture, global_batch_size=2, seq_len=4, **options))


def written(iterator):
    parts = (iterator.origins(), str(iterator.report), iterator.stats(), iterator.metrics())
    return json.dumps(iterator.get_state()) + repr(parts)


@pytest.mark.parametrize("form", [lambda url: {"a": url}, str, "{},1".format])
def test_a_secret_is_in_no_checkpoint_report_origin_or_log(url, form, caplog):
    caplog.set_level(logging.DEBUG, "grainmix")
    failures = [503] * 3
    url.site.refuse = lambda request: failures.pop() if failures else url.refuse(request)
    with batches(form(url())) as iterator:
        next(iterator)
        assert "/a.jsonl" in written(iterator)
        assert "SECRET" not in written(iterator) + caplog.text
    assert "Trying again" in caplog.text


@pytest.mark.parametrize("status", [400, 403, 404, 503])
def test_a_secret_is_in_no_error_or_traceback(url, status, caplog):
    url.site.refuse = lambda request: status
    for mixture in ({"a": url()}, url("/mix.json"), {"a": {"path": url(), "weight": url()}}):
        with pytest.raises(GrainmixError) as caught:
            next(batches(mixture))
        assert "SECRET" not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize("form", ["password", "container"])
@pytest.mark.parametrize("secret", ["SECRET1", "$TOKEN"])
def test_a_mixture_behind_a_secret_opens_the_files_beside_it(site, monkeypatch, form, secret):
    monkeypatch.setenv("TOKEN", "SECRET1")
    url = Guarded(site, URLS[form])
    site.files["/mix.json"] = b'{"a": "a.jsonl"}'
    with batches(url("/mix.json").replace("SECRET1", secret), watch=1) as iterator:
        take(iterator, 3)
        assert "SECRET" not in written(iterator)


def test_workers_are_given_the_secret(site):
    url = Guarded(site, URLS["signature"])
    with batches({"a": url()}, workers=1) as iterator:
        assert plain(take(iterator, 3)) == plain(take(batches({"a": url()}), 3))


def test_a_renewed_secret_is_the_same_file_and_no_edit(url, forget_secrets):
    first = batches({"a": {"path": [url(), url("/b.jsonl")]}})
    next(first)
    state, expected = first.get_state(), plain(take(first, 3))
    forget_secrets()
    url.secret = "SECRET2"
    second = batches({"a": {"path": [url(), url("/b.jsonl")]}}, on_change="strict")
    second.set_state(state)
    assert plain(take(second, 3)) == expected


@pytest.mark.parametrize("form", ["password", "signature"])
def test_an_update_stays_in_force_while_watch_or_a_resume_renews_the_secret(
    site, tmp_path, forget_secrets, form
):
    def renew(secret):
        url.secret = secret
        file.write_text(json.dumps({"a": url(), "b": url("/b.jsonl")}))

    url, file = Guarded(site, URLS[form]), tmp_path / "mix.json"
    renew("SECRET1")
    running = batches(file, watch=1)
    next(running)
    running.update({"a": url()})
    renew("SECRET2")
    assert max(batch["inputs"].max() for batch in take(running, 300)) <= 2000
    assert any("SECRET2" in path for _, path, _ in site.log) or form == "password"
    forget_secrets()
    renew("SECRET3")
    resumed = batches(file)
    resumed.set_state(running.get_state())
    assert plain(take(resumed, 20)) == plain(take(running, 20))
    assert len(resumed.get_state()["run"]["log"]) == 2


@pytest.mark.parametrize("secret", ["SECRET1", "$TOKEN"])
def test_trace_takes_the_secret_from_a_variable_or_from_the_mixture(
    url, tmp_path, monkeypatch, forget_secrets, secret
):
    monkeypatch.setenv("TOKEN", "SECRET1")
    place, mark, query = url().partition("?")
    monkeypatch.setenv("QUERY", query)
    by_variables = place.replace("SECRET1", "$TOKEN") + "?$QUERY" * len(mark)
    mixture = {"a": url() if secret == "SECRET1" else by_variables}
    iterator = batches(mixture)
    take(iterator, 2)
    iterator.save(tmp_path / "saved")
    forget_secrets()
    trace = functools.partial(grainmix.trace, tmp_path / "saved", 1)
    if secret == "SECRET1":
        with pytest.raises(GrainmixError, match="a checkpoint holds neither"):
            trace()
    found = trace(mixture=mixture if secret == "SECRET1" else None)
    assert [piece["index"] for piece in found["pieces"]] == [o.index for o in iterator.origins()]
    assert "SECRET" not in json.dumps(found)


def scrub(record, api_key):
    return record


@pytest.mark.parametrize("name", ["bare", "updated"])
def test_a_checkpoint_of_release_0_2_goes_on_and_sheds_its_secrets(site, monkeypatch, name):
    """The second run has an update() in force, and a `"shuffle": true` that 0.2 did not hash."""
    run = json.loads(Path(__file__).with_name("secrets-0.2.json").read_text())[name]
    Guarded(site, "").secret = "SECRET2"
    monkeypatch.setenv("SITE", site.host)
    renewed = json.loads(json.dumps(run["mixture"]).replace("SECRET1", "SECRET2"))
    transforms = {"scrub": functools.partial(scrub, api_key="SECRET9")}
    iterator = batches(renewed, transforms=transforms, on_change="strict")
    iterator.set_state(run["state"])
    assert [batch["inputs"][:, 0].tolist() for batch in take(iterator, 10)] == run["next"]
    assert "SECRET" not in written(iterator)


def test_a_transforms_arguments_are_compared_and_not_stored(tmp_path):
    def with_key(key):
        transform = functools.partial(scrub, api_key=key)
        return batches({"a": {"path": str(tmp_path / "a.jsonl"), "transform": transform}})

    (tmp_path / "a.jsonl").write_bytes(RECORDS)
    next(iterator := with_key("SECRET1"))
    assert "SECRET" not in written(iterator)
    with_key("SECRET1").set_state(iterator.get_state())
    with pytest.raises(GrainmixError, match=r"Keep its transform in transforms=..scrub") as caught:
        with_key("SECRET2").set_state(iterator.get_state())
    assert "SECRET" not in str(caught.value)


def test_a_url_that_is_data_is_stored_as_it_is(tmp_path):
    page = "https://example.com/page?id=7"
    (tmp_path / "a.jsonl").write_bytes(jsonl([{"text": [1] * 4, "url": page}]))
    iterator = batches({"a": {"path": str(tmp_path / "a.jsonl"), "filter": [["url", "==", page]]}})
    next(iterator)
    assert page in written(iterator)


@pytest.mark.parametrize(
    "path",
    [
        "s3://bucket/part-??.parquet",
        "https://host/part-?.jsonl",
        "hf://datasets/me/data@v1/a.jsonl",
        "abfs://container@account.dfs.core.windows.net/a.jsonl",
        "github://owner:repository@main/a.jsonl",
        "https://me:${TOKEN}@host/a.jsonl?$SIGNATURE",
        "data/me:you@home/a?b=c",
    ],
)
def test_a_path_without_a_secret_is_its_own_public_form(path):
    assert public(path) == path


def test_a_password_is_dropped_in_any_scheme():
    assert public("sftp://me:p@ss@host/a@b.jsonl") == "sftp://me@host/a@b.jsonl"
