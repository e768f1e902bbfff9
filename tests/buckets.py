"""Real object stores on 127.0.0.1, behind a proxy that counts requests and can inject faults.

    with s3_server() as bucket:       # or gcs_server(), or s3_server(weed="/path/to/weed")
        url = bucket.upload(folder)   # s3://corpus/<name>
        ...
        print(bucket.requests, bucket.bytes_sent)

Each store runs in a process of its own, and the clients' settings are in os.environ meanwhile. The
proxy runs on threads of this process. To time a client's CPU, use `counted=False`.
"""

import contextlib
import http.client
import http.server
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import fsspec

NAME = "corpus"
WEED = os.environ.get("GRAINMIX_TEST_WEED")
"""SeaweedFS's program, if the tests are to use that in place of moto."""

_GCS = """
import http.server, sys
from gcp_storage_emulator.server import create_server
http.server.HTTPServer.request_queue_size = 512
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket=sys.argv[2]).run()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Bucket:
    """A running store with one bucket, at `url`."""

    def __init__(self, scheme, command, port):
        self.url, self.port, self._command = f"{scheme}://{NAME}", port, command
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self.reset()

    def reset(self):
        """Forgets the requests so far, and stops injecting faults."""
        self.log = []
        """The method, path and reply size of each request."""
        self.fault = lambda method, path: None
        """Gives a status to answer with, "cut" to send half of the reply, or None."""
        self.key_id = ""
        """If set, a request that is signed with another key gets a 403."""

    @property
    def requests(self):
        return len(self.log)

    @property
    def bytes_sent(self):
        return sum(size for _, _, size in self.log)

    def fail(self, fault, times, when=lambda method, path: True):
        """Injects `fault` into the next `times` requests for which `when` holds."""
        left = [fault] * times

        def inject(method, path):
            with self._lock:
                return left.pop() if left and when(method, path) else None

        self.fault = inject
        return left

    @property
    def client(self):
        return fsspec.url_to_fs(self.url, use_listings_cache=False)[0]

    def folder(self):
        """The URL of a folder that nothing has used."""
        return f"{self.url}/{next(self._numbers)}"

    def put(self, url, data):
        self.client.pipe_file(url, data)
        return url

    def upload(self, folder, url=None):
        """Copies a local folder, hidden files too, and gives its URL."""
        url = url or self.folder()
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        for first in range(0, len(paths), 16):
            some = paths[first : first + 16]
            self.client.pipe({f"{url}/{p.relative_to(folder)}": p.read_bytes() for p in some})
        return url

    def start(self):
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        self._process = subprocess.Popen(self._command, **quiet)
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            assert self._process.poll() is None, f"{self._command} has exited"
            assert time.monotonic() < deadline, f"{self._command} does not listen"
            time.sleep(0.05)

    def stop(self, gently=False):
        """Stopped `gently`, SeaweedFS saves its state first, which takes some seconds."""
        self._process.send_signal(signal.SIGTERM if gently else signal.SIGKILL)
        self._process.wait()


class _Proxy(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        bucket, path = self.server.bucket, unquote(self.path)
        body = self._body()
        is_valid = bucket.key_id in self.headers.get("Authorization", "")
        fault = bucket.fault(self.command, path) if is_valid else 403
        status, headers, data = fault, [], b""
        if not isinstance(fault, int):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", bucket.port)) as store:
                kept = {key: value for key, value in self.headers.items() if key != "Expect"}
                store.request(self.command, self.path, body, kept)
                reply = store.getresponse()
                status, headers, data = reply.status, reply.getheaders(), reply.read()
        bucket.log.append((self.command, path, len(data)))
        self.send_response_only(status)
        for key, value in headers:
            if key.lower() not in ("connection", "transfer-encoding", "content-length"):
                self.send_header(key, value)
        length = dict(headers).get("Content-Length", 0) if self.command == "HEAD" else len(data)
        self.send_header("Content-Length", length)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)
        self.close_connection |= fault == "cut"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_PATCH = forward

    def _body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))


class _ProxyServer(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, address):
        """A store that is down, or a client that has gone, just closes the connection."""


@contextlib.contextmanager
def _running(bucket, counted, settings):
    with contextlib.ExitStack() as stack:
        port = bucket.port
        if counted:
            proxy = stack.enter_context(_ProxyServer(("127.0.0.1", 0), _Proxy))
            proxy.bucket, port = bucket, proxy.server_port
            threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(proxy.shutdown)
        stack.enter_context(mock.patch.dict(os.environ, settings(f"127.0.0.1:{port}")))
        bucket.start()  # SeaweedFS takes its keys from the environment
        stack.callback(bucket.stop)
        client = fsspec.get_filesystem_class(bucket.url.partition(":")[0])
        client.clear_instance_cache()
        stack.callback(client.clear_instance_cache)
        yield bucket


def _s3_settings(address):
    return {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ENDPOINT_URL_S3": f"http://{address}",
        "TENSORSTORE_S3_ENDPOINT": f"http://{address}",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
    }


def _gcs_settings(address):
    hosts = ("STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT", "TENSORSTORE_GCS_HTTP_URL")
    return {
        **dict.fromkeys(hosts, f"http://{address}"),
        **dict.fromkeys(("GCE_METADATA_ROOT", "GCE_METADATA_HOST"), address),
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "NO_GCE_CHECK": "true",
        "GCSFS_NO_TELEMETRY": "1",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # which asks for the bucket's type by gRPC
        "FSSPEC_GS_TOKEN": "anon",
        "FSSPEC_GCS_TOKEN": "anon",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "made-up",
    }


@contextlib.contextmanager
def s3_server(weed=WEED, counted=True):
    """moto's S3 server, or SeaweedFS if `weed` names its program."""
    port, folder = free_port(), tempfile.mkdtemp()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if weed:
        ports = [f"-{part}.port={free_port()}" for part in ("master", "volume", "filer")]
        ports += [f"-{p}.port.grpc={free_port()}" for p in ("master", "volume", "filer", "s3")]
        command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", *ports]
        command += ["-s3", f"-s3.port={port}", "-s3.port.iceberg=0", "-master.telemetry=false"]
        command += [f"-s3.localSocket={folder}/s3.sock", f"-filer.localSocket={folder}/filer.sock"]
        command += ["-master.volumeSizeLimitMB=512", "-volume.max=64"]
    try:
        with _running(Bucket("s3", command, port), counted, _s3_settings) as bucket:
            bucket.client.mkdir(NAME)
            yield bucket
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def gcs_server(counted=True):
    """gcp-storage-emulator."""
    port = free_port()
    bucket = Bucket("gs", [sys.executable, "-c", _GCS, str(port), NAME], port)
    anonymous = {scheme: {"token": "anon"} for scheme in ("gs", "gcs")}
    with _running(bucket, counted, _gcs_settings), mock.patch.dict(fsspec.config.conf, anonymous):
        from gcsfs.core import GCSFileSystem  # the plain client, even if gcsfs was imported before

        for scheme in anonymous:
            fsspec.register_implementation(scheme, GCSFileSystem, clobber=True)
        GCSFileSystem.clear_instance_cache()
        yield bucket
