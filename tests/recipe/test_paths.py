"""Which files a path stands for."""

import json
import unicodedata

import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import write_array_record


@pytest.fixture(autouse=True)
def _work_elsewhere(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


def put(folder, *values):
    """One file, with one record, for each value."""
    for value in values:
        write_array_record(folder / f"{value}.array_record", [{"text": [value]}])


def read(folder, **sources):
    """Every record of a mixture that is saved in `folder`, in stored order."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "mix.json").write_text(json.dumps(sources))
    records = grainmix.blend(folder / "mix.json", shuffle=False)
    return [int(records[at].value[0]) for at in range(len(records))]


def test_a_relative_path_is_tried_from_the_file_then_from_the_working_directory(tmp_path):
    put(tmp_path / "configs/near", 1)
    put(tmp_path / "cwd/far", 2)
    assert read(tmp_path / "configs", a=["near/*", "far/*"]) == [1, 2]
    with pytest.raises(GrainmixError, match=r'"a": "no/\*" matches no file in .*configs and .*cwd'):
        read(tmp_path / "configs", a=["near/*", "no/*"])


def test_different_matches_in_both_places_are_refused(tmp_path):
    put(tmp_path / "configs/data", 1)
    put(tmp_path / "cwd/data", 1)
    with pytest.raises(GrainmixError, match=r"different files in .*configs and .*cwd"):
        read(tmp_path / "configs", a="data/*")


def test_the_same_matches_in_both_places_are_read_once(tmp_path):
    put(tmp_path / "data", 1, 2)
    (tmp_path / "cwd/data").symlink_to(tmp_path / "data")
    assert read(tmp_path, a="data/*") == read(tmp_path / "configs", a="../data/*") == [1, 2]


def test_matches_are_sorted_and_each_is_read_once(tmp_path):
    put(tmp_path / "data", 3, 1, 2)
    assert read(tmp_path, a=["data/3*", "./data//[12].array_record", "data/?.*"]) == [1, 2, 3]


@pytest.mark.parametrize("path", ["data/x", "data/x/", "data/*", "data/**/*.array_record"])
def test_a_folder_stands_for_its_data_files(tmp_path, path):
    put(tmp_path / "data/x", 1, 2)
    for name in ("README.md", "_SUCCESS", "dataset_info.json", "._1.array_record"):
        (tmp_path / "data/x" / name).write_text("not data")
    assert read(tmp_path, a=path) == [1, 2]


def test_a_folder_without_data_files_says_which_count(tmp_path):
    put(tmp_path / "data/deeper", 1)
    with pytest.raises(GrainmixError, match=r"It is a folder, so only \.array_record"):
        read(tmp_path, a="data")


@pytest.mark.parametrize("name", ["my data", "données", "run [2]", "a,b;c", "why?"])
def test_any_folder_name_works_wherever_it_stands(tmp_path, monkeypatch, name):
    put(tmp_path / name, 1, 2)
    monkeypatch.setenv("HOME", str(tmp_path / name))
    monkeypatch.setenv("DATA", str(tmp_path / name))
    assert read(tmp_path / name, a="*.array_record") == [1, 2]
    for folder in (name, tmp_path / name, "~", "$DATA", "${DATA}"):
        assert read(tmp_path, a=f"{folder}/*.array_record") == [1, 2]
        assert read(tmp_path, a=str(folder)) == [1, 2]


def test_the_mixture_file_itself_may_be_under_home_or_a_variable(tmp_path, monkeypatch):
    (tmp_path / "mix.json").write_text('{"a": "a"}')
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in ("~/mix.json", "$HOME/mix.json", "../mix.json"):
        assert grainmix.load_mixture(path).file == str(tmp_path / "mix.json")


def test_a_variable_that_is_not_set_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("DATA", raising=False)
    with pytest.raises(GrainmixError, match=r'source "a": \$DATA/\* uses \$DATA, which is not set'):
        read(tmp_path, a="$DATA/*")


def test_a_folder_copied_from_macos_is_found_by_its_typed_name(tmp_path):
    put(tmp_path / unicodedata.normalize("NFD", "données"), 1)
    assert read(tmp_path, a="donn\u00e9es/*") == [1]


def test_a_file_name_that_is_not_utf8_is_read(tmp_path):
    put(tmp_path / "data", 1)
    (tmp_path / "data/1.array_record").rename(tmp_path / "data/caf\udce9.array_record")
    assert read(tmp_path, a="data") == [1]


def test_two_dots_after_a_link_lead_where_the_shell_would_go(tmp_path):
    put(tmp_path / "store/data", 1)
    (tmp_path / "store/configs").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "store/configs")
    assert read(tmp_path / "link", a="../data/*") == read(tmp_path / "link", a="../data") == [1]


@pytest.mark.parametrize("twin", ["data/*", "./data", "link", {"path": "data", "slice": "0:"}])
def test_two_sources_that_read_the_same_records_are_refused(tmp_path, twin):
    put(tmp_path / "data", 1, 2)
    (tmp_path / "link").symlink_to(tmp_path / "data")
    with pytest.raises(GrainmixError, match='sources "a" and "b" read the same records'):
        read(tmp_path, a="data/*", b=twin)


def test_two_sources_may_read_other_slices_or_fields_of_the_same_files(tmp_path):
    write_array_record(tmp_path / "x.array_record", [{"p": [k], "q": [k + 2]} for k in (1, 2)])
    entries = {"a": ("p", ":1"), "b": ("p", "1:"), "c": ("q", ":")}
    sources = {n: {"path": "x.*", "field": f, "slice": s} for n, (f, s) in entries.items()}
    assert sorted(read(tmp_path, **sources)) == [1, 2, 3, 4]
