"""The manual's examples run, and its links lead somewhere."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.buckets import s3_server
from tests.support import ROOT, run_cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
API = ROOT / "docs/reference/api.md"
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SHELL = "import subprocess; subprocess.run(['bash', '-euo', 'pipefail', '-c', {!r}], check=True)"


@pytest.fixture(scope="module")
def demo_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    assert run_cli("demo", "--dir", folder, "--data-only").returncode == 0
    return folder


def examples(page):
    """A page's blocks as one Python script, in which its shell blocks are calls."""
    blocks = [(kind, code) for skip, kind, code in BLOCK.findall(page.read_text()) if not skip]
    runnable = [(kind, code) for kind, code in blocks if kind in ("python", "bash")]
    return "\n".join(code if kind == "python" else SHELL.format(code) for kind, code in runnable)


@contextlib.contextmanager
def corpus_bucket(scratch):
    """s3://corpus on a server of our own, with the files that the examples name."""
    with s3_server(counted=False) as bucket:
        for name in "web", "code":
            (folder := scratch / name).mkdir()
            table = pa.table({"text": [f"{name} {n}" for n in range(400)]})
            pq.write_table(table, folder / "part-0.parquet", row_group_size=100)
            bucket.upload(folder, f"{bucket.url}/{name}")
        yield


def label(page):
    return page.relative_to(ROOT).as_posix()


def case(page):
    """The examples take minutes in all, so the quick tests run only a newcomer's first pages."""
    is_first = page.name in ("README.md", "tutorial.md")
    return pytest.param(page, id=label(page), marks=[] if is_first else [pytest.mark.slow])


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_the_examples_run(page, demo_data, tmp_path):
    folder, script = tmp_path / "work", examples(page)
    shutil.copytree(demo_data, folder / "demo" if page.parent == ROOT else folder)
    for name in "configs", "scripts":
        shutil.copytree(ROOT / name, folder / name)
    (folder / "page.py").write_text(script)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    assert "gs://" not in script, "only s3:// has a server here"
    with corpus_bucket(tmp_path) if "s3://" in script else contextlib.nullcontext():
        result = subprocess.run(
            [sys.executable, "page.py"],
            cwd=folder,
            env={**os.environ, "PATH": path},
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor and linked != API:  # the site's build checks the anchors that docstrings make
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
