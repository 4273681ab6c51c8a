"""Rows of text in the files and folders that data sets are published in."""

import gzip
import json
import random
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet
import pytest

import claret
from claret.runtime.model.formats import text_files
from claret.session.data import row_files, spool
from claret.session.data.parquet import read_parquet_table
from claret.session.data.row import Columns
from claret.session.data.rows import read_rows
from claret.session.data.split_files import SplitFolder
from tests.support import TRIALS

ROWS = [{"text": f'café \u2028 "{at}" ] \\ 🙂' * at, "tags": [at, -1.5e-7, None, {"a": True}]} for at in range(1, 9)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
JSON_FORMS = {
    "lines": LINES,
    "windows": LINES.replace("\n", "\r\n\r\n").rstrip(),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=1),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


def fields_of(data, **options):
    return [row.fields for row in read_rows(data, **options)]


@pytest.mark.parametrize("form", JSON_FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_json_reads_the_same_wherever_its_blocks_end(tmp_path, monkeypatch, form, encoding):
    (path := tmp_path / "rows.json.gz").write_bytes(gzip.compress(JSON_FORMS[form].encode(encoding)))
    for size in 1, 2, 3, 7, 50, 10_000:
        monkeypatch.setattr(row_files, "_BLOCK_CHARS", size)
        monkeypatch.setattr(text_files, "_BLOCK_BYTES", 4 * size)
        assert fields_of(path) == ROWS, size


def test_a_damaged_array_is_refused_if_json_refuses_it(tmp_path, monkeypatch):
    monkeypatch.setattr(row_files, "_BLOCK_CHARS", 16)
    for seed in range(TRIALS * 5):
        choose = random.Random(seed)
        text = json.dumps(ROWS[:3], indent=choose.choice([None, 1]))
        at = choose.randrange(1, len(text))
        text = choose.choice([text[:at], text[:at] + text[at + 1 :]])
        (path := tmp_path / "rows.json").write_text(text)
        try:
            want = json.loads(text)
        except ValueError:
            with pytest.raises(claret.InputError, match=r"rows\.json: (item|line) \d"):
                read_rows(path)
        else:
            assert fields_of(path) == want


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": 1,, "b": 2}\n', "line 3 is not JSON.*its character 9"),
        ("a.jsonl", b'{"a": 1}\n{"a": 1\n{"a": 2}\n', "line 2 is not JSON"),
        ("a.jsonl", b'[{"role": "user"}]\n[{"role": "user"}]\n', "line 2 follows a whole array"),
        ("a.json", b'[{"a": 1},\n{"a": }]', "item 2 is not JSON"),
        ("a.json", b"[]", "holds no rows"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], r"cannot read .*a\.jsonl\.gz"),
        ("a.jsonl.gz", b"{}", r"cannot read .*Not a gzipped file"),
        ("a.txt", "é ab\n".encode() * 100_000 + b"\xff\n", "line 100001 is not text"),
        ("a.csv", b"a,a\nx,y\n", "both called 'a'"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_by_its_place(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(claret.InputError, match=message):
        read_rows(tmp_path / name)


def test_a_western_letter_far_down_a_file_decides_its_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 64)
    (tmp_path / "a.txt").write_bytes(b"plain\n" * 100 + b"caf\xe9\n")
    with pytest.warns(UserWarning, match="cp1252"):
        assert read_rows(tmp_path / "a.txt")[-1].text("text") == "café"


def labelled_table():
    kind = {"_type": "ClassLabel", "names": ["pos", "neg"]}
    features = {"label": kind, "old": {"_type": "Sequence", "feature": kind}, "older": [kind], "x": {"_type": "Value"}}
    columns = {"x": [1, 0, 2], "label": [1, 0, -1], "old": [[0], [], [1, 0]], "older": [[1]] * 3}
    return pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})


def test_parquet_and_arrow_name_their_classes(tmp_path):
    pyarrow.parquet.write_table(table := labelled_table(), tmp_path / "a.parquet")
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    for name in "a.parquet", "a.arrow":
        rows = read_rows(tmp_path / name, columns=Columns.parse(["kind=Label"]))
        assert [row.get("kind") for row in rows] == ["neg", "pos", None]
        assert [rows[2].get(x) for x in ("x", "old", "older")] == [2, ["neg", "pos"], ["neg"]]
        assert rows[0].class_names("kind") == ["pos", "neg"]
    pyarrow.parquet.write_table(table.slice(0, 2), tmp_path / "a.parquet")
    assert read_parquet_table([tmp_path / "a.parquet"] * 2).labels(1).tolist() == ["neg", "pos"] * 2


def test_only_parquet_needs_pyarrow(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (tmp_path / "a.csv").write_text("text,label\none,two\n")
    assert fields_of(tmp_path / "a.csv") == [{"text": "one", "label": "two"}]
    with pytest.raises(claret.InputError, match=r'a\.parquet needs claret\[parquet\].*pip install "\.\[parquet\]"'):
        read_rows(tmp_path / "a.parquet")


def test_columns_are_renamed_joined_and_ignored():
    given = {"Q": "one", "more": "two", "blank": " ", "prompt": "old", "id": 7, "rest": "x"}
    (row,) = read_rows([given], columns=Columns.parse(["prompt=q+blank+more"], ["ID"]))
    assert (row.text("prompt"), row.names, row.has("id"), row.fields) == (
        "one\n\ntwo",
        ["prompt", "rest"],
        False,
        given,
    )
    with pytest.raises(claret.InputError, match="no column 'mor'; did you mean 'more'"):
        read_rows([given], columns=Columns.parse(["prompt=mor"]))
    with pytest.raises(claret.InputError, match="prompt=question"):
        Columns.parse(["prompt"])


def test_rows_are_a_sequence(monkeypatch):
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 100)
    rows = read_rows(iter(ROWS)) + read_rows(ROWS[:2])
    assert [row.fields for row in rows] == ROWS + ROWS[:2]
    assert [row.fields for row in rows[-3:]] == [ROWS[-1], *ROWS[:2]]
    with pytest.raises(claret.InputError, match="is a dict"):
        read_rows({"train": ROWS})


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_memory_does_not_hold_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 1000)
    texts = [f"{at} " + "word " * 2000 for at in range(600)]
    objects = [json.dumps({"text": text}) for text in texts]
    forms = {"a.jsonl": objects, "a.json": [f"[{','.join(objects)}]"], "a.csv": ["text", *texts], "a.txt": texts}
    (tmp_path / name).write_text("\n".join(forms[name]))
    tracemalloc.start()
    try:
        assert all(row.text("text") == text for row, text in zip(read_rows(tmp_path / name), texts, strict=True))
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / name).stat().st_size / 2
    finally:
        tracemalloc.stop()


def folder_of(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return SplitFolder(root)


def names_of(root, split):
    return split and " ".join(path.relative_to(root).as_posix() for path in split.files)


@pytest.mark.parametrize(
    ("training", "validation", "others"),
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl README.md dataset_infos.json train_small.jsonl .git/train.txt"),
        ("data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet", None, "data/test-00000-of-00001.csv"),
        ("en/train-00000-of-00001-9f3a.parquet", None, "en/unsupervised-00000-of-00001.parquet"),
        ("Train/2.jsonl.gz Train/10.json", "Dev/0.json", "Test/0.json Train/notes.txt"),
        ("sst_train_1.csv sst_train_2.csv", "sst_val.csv", "sample_submission.csv"),
        ("train/data-00000-of-00001.arrow", None, "train/state.json train/cache-1.arrow dataset_dict.json"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("constraints.jsonl latest.jsonl", None, "LICENSE.txt"),
    ],
)
def test_splits_are_found_by_their_names(tmp_path, training, validation, others):
    folder = folder_of(tmp_path, f"{training} {validation or ''} {others}")
    split = folder.choose(None, "train")
    assert (names_of(tmp_path, split), names_of(tmp_path, folder.validation_for(split))) == (training, validation)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("cola/train.csv sst2/train.csv", "several data sets"),
        ("train.csv train.jsonl", "two formats"),
        ("train_sft.jsonl train_gen.jsonl", "train_gen, train_sft; choose one with --split"),
        ("test.jsonl", "no split 'train'.*'test'"),
        ("notes.md", "holds no .jsonl"),
    ],
)
def test_a_doubtful_folder_is_refused(tmp_path, names, message):
    with pytest.raises(claret.InputError, match=message):
        folder_of(tmp_path, names).choose(None, "train")


def test_a_missing_shard_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="only 1 of the 2 files"):
        folder_of(tmp_path, "train-00001-of-00002.parquet").choose(None, "train")
