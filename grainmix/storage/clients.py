"""Requests to stores. Each fsspec client has its own ways, which its `Client` here evens out.

Every failure is an `OSError` with an error number, and `ENOENT` only if the store said so.
"""

import errno
import functools
import os
import re
import ssl
import string
import urllib.parse
from collections.abc import Sequence
from typing import Any, NamedTuple

import fsspec

from grainmix import credentials
from grainmix.errors import GrainmixError, printable
from grainmix.extras import Extra
from grainmix.storage import faults

huggingface_hub = Extra("huggingface_hub", "tokenizers", "An hf:// path")

Info = dict[str, Any]
Place = int | None

_VERSION_KEYS = (
    *("crc32c", "ETag", "blob_id", "etag", "Content-MD5", "Digest"),
    *("generation", "mtime", "created", "Last-Modified"),
)
"""Tags of the content come first, so that uploading the same bytes again is no change."""
_HUB_PATH = re.compile(
    r"(?P<repository>hf://(?!buckets/)((dataset|space|model)s/)?[^/@]+/[^/@]+)"
    r"(@(refs/(convert/[^/]+|pr/\d+)|[^/]+))?/"
)
_COMMIT = re.compile(r"@[0-9a-f]{40}(/|$)")
_SMALL_BYTES = 16 << 20


class Stat(NamedTuple):
    size: int
    version: int | str
    """Changes with the content: the time in nanoseconds, the store's tag, or "" if it has none."""
    hash: str = ""
    """The store's hash of the content, as "kind:value". Only hashes of one kind compare."""


class Client:
    """How to ask a store. The methods that take a file system and a key are for `call`."""

    permission = "Check your credentials."
    keeps_credentials = False
    """Whether the fsspec client reads its credentials only when it is made."""

    def connect(self, url: str) -> Any:
        """The file system and the key. A cached listing would hide new and edited files."""
        return fsspec.url_to_fs(url, use_listings_cache=False)

    def info(self, system: Any, key: str) -> Any:
        return system.info(key)

    def ls(self, system: Any, key: str) -> Any:
        return system.ls(key, detail=True)

    def cat_file(self, system: Any, key: str, start: Place = None, end: Place = None) -> Any:
        return system.cat_file(key, start=start, end=end)

    def pipe_file(self, system: Any, key: str, data: bytes) -> None:
        system.pipe_file(key, data)

    def put_file(self, system: Any, key: str, local: str) -> None:
        system.put_file(local, key)

    def rm_file(self, system: Any, key: str) -> None:
        system.rm_file(key)

    def hash(self, path: str, info: Info) -> str:
        return ""


class _Google(Client):
    permission = "Reading takes storage.objects.get and storage.objects.list."
    keeps_credentials = True

    def connect(self, url: str) -> Any:
        Extra("gcsfs", "gcs", "A gs:// path").imported()
        return super().connect(url)

    def hash(self, path: str, info: Info) -> str:
        return f"crc32c:{info['crc32c']}" if info.get("crc32c") else ""


class _S3(Client):
    permission = (
        "Reading takes s3:GetObject. Without s3:ListBucket, S3 also refuses to say that a file "
        "does not exist."
    )
    keeps_credentials = True

    def connect(self, url: str) -> Any:
        Extra("s3fs", "s3", "An s3:// path").imported()
        chosen = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        config = {"max_pool_connections": 64, **chosen}
        return fsspec.url_to_fs(url, use_listings_cache=False, config_kwargs=config)

    def hash(self, path: str, info: Info) -> str:
        """An ETag depends on how the object was uploaded, and a copy may have another."""
        tag = info.get("ETag", "").strip('"')
        return tag and f"etag {path} {tag.partition('-')[2]}:{tag}"


class _Web(Client):
    permission = (
        "Give a valid password or signature in the mixture, since a checkpoint holds neither. A "
        "signature opens one file, so list the signed URL of each file. A store that may not be "
        "listed also refuses to say that a file does not exist: allow that, or copy the data."
    )

    def connect(self, url: str) -> Any:
        if "://query-" in url:
            raise PermissionError("the URL's query is not known")
        if "?" not in url:
            return fsspec.filesystem("http"), url
        literal = urllib.parse.quote(url, safe=string.punctuation)  # the client would respell it
        return fsspec.filesystem("http", encoded=True), literal

    def info(self, system: Any, key: str) -> Any:
        try:
            return system.info(key)
        except FileNotFoundError as error:  # which stands for every failure, even a 503
            raise error.__cause__ or error from None

    def cat_file(self, system: Any, key: str, start: Place = None, end: Place = None) -> Any:
        headers = {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        data = system.cat_file(key, start=start, end=end, headers=headers)
        if start is None or end is None or len(data) <= end - start:
            return data
        if len(data) > _SMALL_BYTES:
            raise ValueError("the server ignores Range and sends the whole file. Download the file")
        return data[start:end]


class _Hub(Client):
    """Its client caches listings for ever, which is right only for a commit. See `pinned`."""

    permission = "Run `hf auth login`, and accept the terms of a gated dataset on its page."

    def connect(self, url: str) -> Any:
        return _hub(), url

    def info(self, system: Any, key: str) -> Any:
        is_fresh = not _COMMIT.search(key)  # a fresh answer has a version only if it is expanded
        return system.info(key, refresh=is_fresh, expand_info=is_fresh)

    def ls(self, system: Any, key: str) -> Any:
        return system.ls(key, detail=True, refresh=not _COMMIT.search(key))

    def cat_file(self, system: Any, key: str, start: Place = None, end: Place = None) -> Any:
        end = self.info(system, key)["size"] if end is None else end
        return system.cat_file(key, start, end, size=end, cache_type="none")  # else 5 MB more

    def commit(self, system: Any, key: str) -> Any:
        found = system.resolve_path(key)
        api = huggingface_hub.HfApi(endpoint=system.endpoint, token=system.token)
        return api.repo_info(found.repo_id, revision=found.revision, repo_type=found.repo_type).sha

    def hash(self, path: str, info: Info) -> str:
        return f"git:{info['blob_id']}" if info.get("blob_id") else ""


_CLIENTS = {
    **dict.fromkeys(("gs", "gcs"), _Google()),
    **dict.fromkeys(("s3", "s3a"), _S3()),
    **dict.fromkeys(("http", "https"), _Web()),
    "hf": _Hub(),
}


def _client_of(path: str) -> Client:
    return _CLIENTS.get(path.partition("://")[0]) or Client()


@functools.cache
def _hub() -> Any:
    """One client for all threads. fsspec would make one for each, and each would list again."""
    return huggingface_hub.HfFileSystem(skip_instance_cache=True)


def call(method: str, path: str, *args: Any, **options: Any) -> Any:
    """Calls a method of the path's `Client`. A remote call is retried with back-off."""
    if "://" not in path:
        return getattr(Client(), method)(fsspec.filesystem("file"), path, *args, **options)
    client = _client_of(path)

    def attempt(may_renew: bool = client.keeps_credentials) -> Any:
        url, system = credentials.revealed(path), None
        try:
            system, key = client.connect(url)
            return getattr(client, method)(system, key, *args, **options)
        except GrainmixError:
            raise
        except Exception as error:
            failure = _failure(error, path, client)
            if url == path and credentials.redact(str(error)) == str(error):
                failure.__cause__ = error  # which a traceback shows, with the URL that it quotes
        if system and failure.errno in (errno.EACCES, errno.EPERM):
            _forget(client, system, url)
            if may_renew:
                return attempt(False)
        raise failure

    try:
        return faults.retrying(_is_transient, lambda _: printable(path))(attempt)
    except OSError as error:
        if not _is_transient(error):
            raise
        tries = len(faults.RETRY_SECONDS) + 1
        raise OSError(errno.ECANCELED, f"{error}, in {tries} tries") from error.__cause__


def stat(path: str) -> Stat:
    """Refuses a file whose bytes cannot be read by their places."""
    info = call("info", path)
    if info.get("contentEncoding") == "gzip" or info["size"] is None:
        raise OSError(
            errno.EPERM,
            f"{path} is served {'without a size or ' * (info['size'] is None)}with "
            "Content-Encoding: gzip, so parts of it cannot be read. Store the file as it is: with "
            "`gcloud storage cp`, leave out -z and -Z. A .jsonl.gz needs no encoding",
        )
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return Stat(int(info["size"]), version, _client_of(path).hash(path, info))


def pinned(paths: Sequence[str]) -> list[str]:
    """`paths`, with the present commit in place of the branch if all are in one hub repository.

    A run then reads on from that commit, whatever is pushed later.
    """
    first = _HUB_PATH.match(paths[0]) if paths else None
    if not first or _COMMIT.search(first[0]) or not all(p.startswith(first[0]) for p in paths):
        return list(paths)
    root = f"{first['repository']}@{call('commit', first[0])}/"
    return [root + path.removeprefix(first[0]) for path in paths]


def _forget(client: Client, system: Any, url: str) -> None:
    """Makes the next request read the credentials again, unless another thread has done so."""
    if isinstance(client, _Hub):
        _hub.cache_clear()  # it remembers a refusal
    elif client.keeps_credentials and client.connect(url)[0] is system:
        system.clear_instance_cache()


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno is None


def _failure(error: Exception, path: str, client: Client) -> OSError:
    """`error` as ours. It has no number if trying again may cure it."""
    cause = " ".join(str(error).replace(credentials.revealed(path), path).split())
    cause = credentials.redact(cause) or type(error).__name__
    status = _status(error) or _status(error.__cause__)
    # gcsfs gives 403 as a bare `OSError`, and 400 as `ValueError`.
    if status in (401, 403) or isinstance(error, PermissionError) or cause.startswith("Forbidden"):
        return OSError(errno.EACCES, f"access to {path} is denied: {cause}. {client.permission}")
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return OSError(errno.ENOENT, os.strerror(errno.ENOENT))
    if (number := getattr(error, "errno", 0)) in (errno.EMFILE, errno.ENFILE):
        return OSError(number, cause)
    is_lasting = type(error) in (ValueError, ImportError, NotImplementedError)
    is_lasting |= isinstance(error, ssl.CertificateError) or number == errno.EINVAL
    is_lasting |= "Credentials" in type(error).__name__
    if status:
        is_lasting = 400 <= status < 500 and status not in (408, 429)
    return OSError(errno.EPERM, cause) if is_lasting else OSError(cause)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status, where aiohttp, gcsfs and huggingface_hub put it."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    status = status or getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else None
