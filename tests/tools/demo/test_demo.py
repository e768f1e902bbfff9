"""The demo's audit can fail. `scripts/test_grain_mix.sh` and the packaging test run the whole."""

import pytest
from typer.testing import CliRunner

from grainmix import GrainmixError
from grainmix.cli import build_app
from grainmix.tools.demo import scenario, texts
from tests.support import run_cli

SOURCES = {"prose": ["ab", "c" * 600], "code": ["d"]}
SEGMENTS = [
    ("prose", "ab", 0, [256, 97, 98, 257]),
    ("prose", "c" * 600, 0, [256] + [99] * 511),
    ("prose", "c" * 600, 512, [99] * 89 + [257]),
    ("code", "d", 0, [256, 100, 257]),
]


@pytest.mark.parametrize(
    ("delivered", "code", "words"),
    [
        (SEGMENTS, 0, "609 of 609 tokens delivered, 0 lost, 0 repeated"),
        (SEGMENTS[:2] + SEGMENTS[3:], 1, "90 lost, 0 repeated"),
        (SEGMENTS + SEGMENTS[:1], 1, "0 lost, 4 repeated"),
        ([*SEGMENTS[:3], ("prose", *SEGMENTS[3][1:])], 1, "3 lost, 3 repeated"),
    ],
)
def test_the_exit_code_follows_an_audit_of_what_was_delivered(monkeypatch, delivered, code, words):
    monkeypatch.setattr(texts, "paragraphs", lambda: SOURCES)
    monkeypatch.setattr(
        scenario, "stages", lambda _: [scenario.Stage("start", "", {}, {}, delivered)]
    )
    result = CliRunner().invoke(build_app(), ["demo"])
    assert result.exit_code == code
    assert words in result.output


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (SEGMENTS, [], (609, 609, 0, 0, 0)),
        (SEGMENTS[1:], [], (605, 605, 0, 0, 4)),
        (SEGMENTS[1:], SEGMENTS[:1], (605, 609, 0, 4, 4)),
        (SEGMENTS[:3], [], (609, 606, 3, 0, 0)),
    ],
)
def test_a_lost_shards_tokens_may_come_only_before_it_is_lost(before, after, expected):
    first = scenario.Stage("start", "", {}, {}, before)
    swap = scenario.Stage("swap", "", {}, {}, after, {"code": ["d"]}, {"prose": ["ab"]})
    assert scenario.audit({"prose": SOURCES["prose"]}, [first, swap]) == expected


def test_a_users_own_files_are_not_overwritten(tmp_path):
    (tmp_path / "grain_mixture.json").write_text("mine")
    result = run_cli("demo", "--dir", tmp_path)
    assert result.returncode == 1
    assert "is not the demo's" in result.stderr
    assert (tmp_path / "grain_mixture.json").read_text() == "mine"


@pytest.mark.parametrize(
    "name",
    ["grain_mixture.json", "data/prose/part-0.array_record", "data/code/part-2.array_record"],
)
def test_a_second_demo_replaces_an_edited_file_only_on_request(tmp_path, monkeypatch, name):
    def demo(*more):
        arguments = ["demo", "--dir", str(tmp_path), "--data-only", *more]
        CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
        return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in tmp_path.glob("**/*.*")}

    monkeypatch.setattr(texts, "paragraphs", lambda: SOURCES)
    first = demo()
    assert demo() == first
    (tmp_path / name).write_text("mine")
    with pytest.raises(GrainmixError, match=f"{name} is not as the demo writes it.*--overwrite"):
        demo()
    assert (tmp_path / name).read_text() == "mine"
    assert {p: v[0] for p, v in demo("--overwrite").items()} == {p: v[0] for p, v in first.items()}
