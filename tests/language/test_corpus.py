"""Users' text becomes a stream of tokens."""

import json
import os

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers.processors import TemplateProcessing

from tests.helpers import cli, write_rows
from vlm_merger.language import corpus, texts
from vlm_merger.language.recipe import load_config

DOCUMENTS = ["One, two.\nThree é 猫.", "It says <|endoftext|> and goes on.", "Last."]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """One that would put a token before each text."""
    made = texts.new_tokenizer([(text, True) for text in DOCUMENTS])
    made.backend_tokenizer.post_processor = TemplateProcessing(f"{texts.END} $A", special_tokens=[(texts.END, 0)])
    made.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture
def prepare(tokenizer, tmp_path):
    def prepared(source, *overrides, **options):
        config = load_config(
            "lm/tiny", [f"data={source}", f"out={tmp_path / 'out'}", f"tokenizer={tokenizer}", *overrides]
        )
        corpus.prepare(config, **options)
        return corpus.Corpus(corpus.corpus_folder(config))

    return prepared


def documents(stream):
    tokens = stream.read(0, len(stream))
    ends = [at for at, token in enumerate(tokens) if token == stream.tokenizer.eos_token_id]
    assert ends[-1] == len(tokens) - 1
    return [stream.tokenizer.decode(tokens[a + 1 : b]) for a, b in zip([-1, *ends], ends, strict=False)]


def write_parquet(path, column="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({column: [*DOCUMENTS, None, " "], "score": range(5)}), path)
    return path


def test_every_container_gives_the_same_stream(prepare, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(texts, "PIECE", 12)
    monkeypatch.setattr(corpus, "BATCH_CHARACTERS", 20)
    (folder := tmp_path / "plain").mkdir()
    for number, text in zip((1, 2, 10, 11), [*DOCUMENTS, ""], strict=True):
        (folder / f"{number}.txt").write_text(text, "utf-8-sig", newline="\r\n")
    rows = [{"text": text} for text in DOCUMENTS]
    sources = [write_rows(tmp_path / name, rows) for name in ("rows.jsonl", "rows.json")]
    for source in [folder, folder / "*.txt", write_parquet(tmp_path / "rows.parquet"), *sources]:
        assert documents(prepare(source)) == DOCUMENTS
    assert "11.txt among them" in capsys.readouterr().err
    stream = prepare(folder)
    whole = stream.read(0, len(stream))
    assert all(stream.read(at, 9) == whole[at : at + 9] for at in range(len(whole) - 8))


def test_a_hub_set_is_fetched_by_its_folder(prepare, tmp_path, monkeypatch):
    def download(repository, repo_type, allow_patterns):
        assert (repository, repo_type, allow_patterns) == ("some/web", "dataset", ["sample/1B", "sample/1B/*"])
        return write_parquet(tmp_path / "hub/sample/1B/000.parquet", "body").parents[2]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert documents(prepare("some/web/sample/1B", "column=body")) == DOCUMENTS


def test_only_what_is_new_or_damaged_is_tokenised_again(prepare, tmp_path):
    first, second = (write_rows(tmp_path / f"rows/{n}.jsonl", [{"text": DOCUMENTS[n]}]) for n in range(2))
    before = prepare(first.parent)
    os.utime(first, (0, 0))
    with pytest.raises(ValueError, match="lm prepare"):
        prepare(first.parent, most_bytes=1)
    assert prepare(first.parent).fingerprint == prepare(first.parent, most_bytes=0).fingerprint == before.fingerprint

    (before.folder / before.parts[1]["file"]).write_bytes(b"")
    with pytest.raises(ValueError, match="has changed during the run"):
        documents(before)
    assert documents(prepare(first.parent)) == DOCUMENTS[:2]
    write_rows(second, [{"text": "Another."}])
    assert prepare(first.parent).fingerprint != before.fingerprint


def test_a_file_replaced_with_its_size_and_time_is_noticed_and_an_earlier_releases_part_is_kept(prepare, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"text": "One"}])
    before, written = prepare(file), file.stat()
    write_rows(file, [{"text": "Two"}])
    os.utime(file, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert documents(prepare(file)) == ["Two"]

    note = (before.folder / before.parts[0]["file"]).with_suffix(".json")
    stored = json.loads(note.read_text())
    del stored["changed_at"]
    note.write_text(json.dumps(stored))
    assert documents(prepare(file, most_bytes=0)) == ["Two"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}\n', r"a\.jsonl, row 1 \(line 3\): no 'text': it has body"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 7}\n', r"row 1 \(line 2\): 'text' is not text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b\n', r"row 1 \(line 2\): invalid JSON"),
        ("a.jsonl", b'{"text": "caf\xe9"}\n', "line 1: this is not UTF-8"),
        ("a.txt", b"one\ntwo\ncaf\xe9", r"a\.txt, line 3: this is not UTF-8"),
        ("a.txt", "one".encode("utf-16"), r"a\.txt, line 1: this is not UTF-8"),
    ],
)
def test_a_bad_row_is_named(prepare, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        prepare(tmp_path / name)


def test_prepare_reports_the_tokens_and_a_later_format_is_refused(tokenizer, prepare, tmp_path):
    source = write_parquet(tmp_path / "rows.parquet")
    said = cli("lm", "prepare", "lm/tiny", f"data={source}", f"out={tmp_path / 'out'}", f"tokenizer={tokenizer}")
    stream = prepare(source, most_bytes=0)
    assert f"holds {len(stream)} tokens" in said
    (stream.folder / "corpus.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="Upgrade"):
        corpus.Corpus(stream.folder)
