"""Which files a path stands for."""

import json
import unicodedata

import pytest

import grainmix
from grainmix import GrainmixError
from tests.formats import writers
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


@pytest.mark.parametrize(
    "paths",
    [
        ["data/1.array_record", "data/2.array_record", "data/1.array_record"],
        ["data/1.array_record", "./data//1.array_record"],
        ["data/1.array_record", "$DATA/1.array_record"],
        ["data", "cwd/../data/"],
        ["data", "data/*"],
    ],
)
def test_a_path_that_a_source_lists_twice_is_refused(tmp_path, monkeypatch, paths):
    put(tmp_path / "data", 1, 2)
    monkeypatch.setenv("DATA", str(tmp_path / "data"))
    with pytest.raises(GrainmixError, match=r'source "a": .* listed twice.*source of their own'):
        read(tmp_path, a=paths)


def test_both_files_of_a_megatron_prefix_may_be_listed(tmp_path):
    writers.megatron(tmp_path / "x", [[1], [2]])
    assert read(tmp_path, a=["x.bin", "x.idx"]) == [1, 2]
    with pytest.raises(GrainmixError, match="listed twice"):
        read(tmp_path, a=["x", "x.bin"])


@pytest.mark.parametrize("form", ["1 {} 2 {}", "{},1;{},2", '{{"train": ["{}", "{}"]}}'])
@pytest.mark.parametrize("twin", ["x", "./x", "x.bin"])
def test_a_path_that_a_blend_lists_twice_is_refused(tmp_path, form, twin):
    writers.megatron(tmp_path / "cwd/x", [[1], [2]])
    text = form.format("x", twin)
    mixture, split = (json.loads(text), "train") if "train" in text else (text, None)
    with pytest.raises(GrainmixError, match="twice"):
        grainmix.blend(grainmix.load_mixture(mixture, split=split))


@pytest.mark.parametrize("path", ["data/x", "data/x/", "data/*", "data/**/*.array_record"])
def test_a_folder_stands_for_its_data_files(tmp_path, path):
    put(tmp_path / "data/x", 1, 2)
    for name in ("README.md", "_SUCCESS", "dataset_info.json", "._1.array_record"):
        (tmp_path / "data/x" / name).write_text("not data")
    assert read(tmp_path, a=path) == [1, 2]


def test_a_folder_without_data_files_says_which_count(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/notes.txt").touch()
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
