"""Keeping passwords, tokens and signatures out of checkpoints, logs, errors and reports.

A URL is split when it enters the package. Everything works with its `public` form, which is also
the file's identity, so a renewed signature is the same file. Only a request gets the whole URL.
"""

import functools
import hashlib
import os
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from sortedcontainers import SortedDict

T = TypeVar("T")

_URL = re.compile(
    r"(?P<scheme>.*?://)(?:(?P<login>[^/?]*)@)?(?P<place>.*?)(?:\?(?P<query>(?=\$|[^/?]*=).*))?",
    re.DOTALL,
)
_URL_IN_TEXT = re.compile(r"""\b\w{2,12}://[^\s"`<>]*[^\s"'`<>.,:;)]""")
_VARIABLE = r"\$(\w+|\{\w+\})"
_SAFE_LOGIN = re.compile(rf"query-[0-9a-f]{{12}}|([^:]*:)?{_VARIABLE}")
_SAFE_QUERY = re.compile(rf"(([^&=]*=)?{_VARIABLE}(&|$))+")
_SIGNATURE = re.compile(r"(^|&)((x-\w+-)?signature|sig)=", re.IGNORECASE)
_FOR_MANY_FILES = re.compile(r"(^|&)(Policy=|sr=[cd]|srt=)")  # CloudFront's and Azure's
_SIGNING_KEY = re.compile(
    r"x-(amz|goog|oss)-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[eiprstv]|s(pr|rt|ip|dd|es|cid|aoid|uoid)|sk(oid|tid|[etsv])",  # Azure's
    re.IGNORECASE,
)
_HIDDEN_ARGUMENTS = re.compile(r"#[0-9a-f]{12}\)")

_held: Any = SortedDict()
"""From the public form of each URL that this process was given to the URL itself."""
_expired: set[str] = set()
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def public(url: str) -> str:
    """`url` without its password, token or signature. A variable such as $TOKEN is no secret.

    Any other part of a query may be a secret too, or may say which file is meant. A digest of it
    stands before the host, so that the URL ends with the file's name.

    Examples:
        >>> public("https://me:hunter2@host/a.jsonl?X-Amz-Expires=60&X-Amz-Signature=5f3e")
        'https://host/a.jsonl'
        >>> public("https://host/a.jsonl?key=5f3e")
        'https://query-4881f2c09875@host/a.jsonl'
    """
    if ("@" not in url and "?" not in url) or not (parts := _URL.fullmatch(url)):
        return url
    scheme, login, place, query = parts.groups("")
    if not scheme.lower().endswith(("http://", "https://")):
        # Here "?" is a wildcard, and container@account or github://owner:repo@commit is a place.
        has_password = ":" in login and scheme != "github://" and not _SAFE_LOGIN.fullmatch(login)
        return url.replace(login, login.partition(":")[0], 1) if has_password else url
    login = login if _SAFE_LOGIN.fullmatch(login) else ""
    if not _SAFE_QUERY.fullmatch(query):
        pairs, is_signed = query.split("&"), _SIGNATURE.search(query)
        rest = [p for p in pairs if not (is_signed and _SIGNING_KEY.fullmatch(p.partition("=")[0]))]
        login, query = f"query-{_digest('&'.join(rest))}" if any(rest) else login, ""
    return f"{scheme}{login and login + '@'}{place}{query and '?' + query}"


def redact(text: str) -> str:
    """`text` with each URL in it in its `public` form."""
    return _URL_IN_TEXT.sub(lambda url: public(url[0]), text) if "://" in text else text


def without_arguments(call: str) -> str:
    """A text such as `scrub(key='5f3e')` with a digest in place of the arguments."""
    name, bracket, arguments = call.partition("(")
    is_safe = not bracket or _HIDDEN_ARGUMENTS.fullmatch(arguments)
    return call if is_safe else f"{name}(#{_digest(arguments)})"


def hold(url: str, is_renewal: bool = False) -> str:
    """The `public` form of `url`. The rest is kept in memory, and replaces what was kept before.

    Args:
        is_renewal: The URL that this one replaces has expired, and is ignored if it comes again.
    """
    if (name := public(url)) != url:
        with _lock:
            if _held.get(name) != url and (is_renewal or url not in _expired):
                _expired.update([_held[name]] if is_renewal and name in _held else [])
                _held[name] = url
                held.cache_clear()
    return name


def revealed(path: str) -> str:
    """The URL to request for `path`.

    A file that was not named itself, such as an index or a file in a folder, gets the login and
    the query of the URL on its host that is most like it.
    """
    with _lock:
        if path in _held:
            return str(_held[path])
        at, host = _held.bisect(path), path.split("/")[:3]
        near = {name: _held[name] for name in _held.islice(max(0, at - 1), at + 1)}
    names = [n for n, url in near.items() if n.split("/")[:3] == host and not _opens_one_file(url)]
    if not names:
        return path
    url: str = near[max(names, key=lambda n: len(os.path.commonprefix([n, path])))]  # noqa: RUF071
    given, wanted = _URL.fullmatch(url), _URL.fullmatch(path)
    assert given
    assert wanted
    return url[: given.start("place")] + wanted["place"] + url[given.end("place") :]


def is_signed(path: str) -> bool:
    """Whether `path` came with a signature that opens this one file and no other."""
    return _opens_one_file(revealed(path))


@functools.cache
def held() -> dict[str, str]:
    """A copy of what `hold` has kept. It is the same object until something changes."""
    with _lock:
        return dict(_held)


def carrying(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, such that it can read this process's URLs after it is sent to another process."""
    return functools.partial(_call_with, held(), function)


def _call_with(urls: Mapping[str, str], function: Callable[..., T], *args: Any) -> T:
    with _lock:
        _held.update(urls)
        held.cache_clear()
    return function(*args)


def _opens_one_file(url: str) -> bool:
    query = url.partition("?")[2]
    return bool(_SIGNATURE.search(query)) and not _FOR_MANY_FILES.search(query)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
