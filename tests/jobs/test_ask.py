"""`mtmd ask`, `Chat.generate_many` and `AskStage`."""

import json
import pickle
import shutil
from itertools import count, islice
from pathlib import Path

import pytest

import mtmd
from mtmd.jobs.answer_store import ANSWER_JOURNAL, AnswerStore
from mtmd.jobs.journal.inputs import FileVersion
from mtmd.jobs.table_output import ANSWER_TABLE, write_csv
from mtmd.output import lock_output
from tests.jobs.conftest import read_lines, read_rows
from tests.support import GOLDEN, TALL, WIDE, needs, noise, record_batch_sizes
from tests.tools import folders
from tests.tools.media import pdf_bytes


@pytest.fixture(scope="module")
def chat(tiny):
    return mtmd.load_chat(tiny("qwen3vl")[0], precision="float32")


def test_generate_many_is_lazy_batched_and_matches_generate(chat, monkeypatch):
    media_items = [WIDE, b"broken", chat.encoder.encode(TALL), *(noise(64, 96, seed) for seed in range(4))]
    expected = [
        media if media == b"broken" else chat.generate("Hi", media, max_new_tokens=9) for media in media_items
    ]
    batch_sizes = record_batch_sizes(chat, monkeypatch)
    batched = list(chat.generate_many("Hi", media_items, max_new_tokens=9, on_error="yield"))
    assert isinstance(batched.pop(1), mtmd.MediaError)
    assert batched == expected[:1] + expected[2:]
    assert 4 in batch_sizes
    with pytest.raises(mtmd.MediaError):
        list(chat.generate_many("Hi", media_items, max_new_tokens=1))
    infinite = (noise(256, 256, seed) for seed in count())
    assert len(list(islice(chat.generate_many("Hi", infinite, max_new_tokens=1), 3))) == 3


def test_item_exceeding_context_is_not_encoded(tiny, monkeypatch):
    chat = mtmd.load_chat(tiny("qwen3vl")[0], context=60)
    monkeypatch.setattr("mtmd.encoding.runner.EncoderRunner.__call__", None)
    [result] = chat.generate_many("Hi", [noise(480, 480)], on_error="yield")
    assert "the context holds 60" in str(result)


@needs("pypdfium2")
@needs("av")
def test_writes_one_line_per_image_page_and_video(ask, chat):
    Path("in/a.pdf").write_bytes(pdf_bytes("", "0 0 50 50 re f"))
    Path("in/broken.png").write_bytes(b"")
    shutil.copy(GOLDEN / "cat-rocket.mp4", "in/clip.mp4")
    exit_code, stderr = ask()
    assert exit_code == 1
    assert "9 stored, 0 unchanged, 1 skipped" in stderr
    assert "9 cut short" in stderr
    media_items = {str(path): path for path in sorted(Path("in").glob("0*"))}
    media_items |= {page.name: page for page in mtmd.pages("in/a.pdf")} | {
        "in/clip.mp4": mtmd.Video("in/clip.mp4")
    }
    expected = [
        (name, chat.generate("What?", m, max_new_tokens=8).text, "length") for name, m in media_items.items()
    ]
    actual = [(line["name"], line["text"], line["finish_reason"]) for line in read_lines()]
    assert actual == [("in/broken.png", "", "error"), *expected]


def test_second_run_processes_only_changed_inputs(ask):
    ask()
    before = read_lines()
    noise(50, 70).save("in/00001.png")
    Path("in/00002.png").write_bytes(b"")
    with Path("out.jsonl").open("a") as file:
        file.write('{"name": "in/cut')
    assert "1 stored, 4 unchanged, 1 skipped" in ask()[1]
    assert [line for line in read_lines() if line in before] == [before[0], *before[3:]]
    assert "5 stored" in ask("-n", 9)[1]
    assert [len(line["text"]) for line in read_lines()] == [9, 9, 0, 9, 9, 9]


def test_different_header_is_rejected_and_moved_model_is_accepted(ask, tiny):
    ask()
    before = Path("out.jsonl").read_bytes()
    assert "6 unchanged" in ask("-m", shutil.copytree(tiny("qwen3vl")[0], "moved"))[1]
    for flags, cause in (
        (("-p", "Why?"), "another prompt"),
        (("-sys", "Be brief."), "another prompt"),
        (("-j", '{"const": 1}'), "another schema"),
        (("-m", tiny("qwen25vl")[0]), "another model"),
        (("--mmproj", tiny("qwen3vl")[0], "-m", tiny("qwen35")[0]), "another model"),
        (("--image-max-tokens", 4), "another choice of flags"),
        (("--chat-template", "chatml"), "another choice of flags"),
        (("--no-thinking",), "another choice of flags"),
    ):
        exit_code, stderr = ask(*flags)
        assert exit_code == 1, stderr
        assert cause in stderr, stderr
    assert Path("out.jsonl").read_bytes() == before


def test_foreign_and_locked_outputs_are_not_modified(ask):
    for name, content in (
        ("out.jsonl", '{"a": 1}\n'),
        ("out.jsonl", "notes"),
        ("out.jsonl", '{"name": "mine"}'),
        ("out.csv", "a,b\n"),
    ):
        Path(name).write_text(content)
        assert ask("-o", name)[0] == 1
        assert Path(name).read_text() == content
    Path("link.jsonl").symlink_to("new.jsonl")
    with lock_output("new.jsonl", ANSWER_JOURNAL):
        assert "another mtmd ask" in ask("-o", "new.jsonl")[1]
        assert "another mtmd ask" in ask("-o", "link.jsonl")[1]


def rewrite_like_jq(line):
    entry = json.loads(line)
    return json.dumps(entry | {"mtime_ns": float(entry["mtime_ns"])}, separators=(",", ":"))


@pytest.mark.parametrize(
    "serialize",
    [
        "\n".join,
        "\r".join,
        lambda texts: "\ufeff" + "\r\n\r\n".join(texts) + "\r\n \r\n",
        lambda texts: "".join(f"{rewrite_like_jq(text)}\n" for text in texts),
    ],
)
def test_corrections_survive_editor_reformatting(ask, serialize):
    ask()
    corrected = [line | {"text": f"café {number}"} for number, line in enumerate(read_lines())]
    Path("out.jsonl").write_bytes(
        serialize([json.dumps(line, ensure_ascii=False) for line in corrected]).encode()
    )
    noise(50, 70).save("in/new.png")
    assert "1 stored, 6 unchanged" in ask()[1]
    noise(50, 70, seed=1).save("in/new.png")
    assert "1 stored, 6 unchanged" in ask()[1]
    assert [line["text"] for line in read_lines()][:-1] == [line["text"] for line in corrected]


def test_invalid_and_concatenated_journals_are_rejected_unmodified(ask):
    ask()
    ask("-o", "why.jsonl", "-p", "Why?")
    original = Path("out.jsonl").read_text()
    start, _, end = original.rstrip().rpartition('"text": "')
    for content, cause in (
        (original + Path("why.jsonl").read_text(), "joins two runs"),
        (f'{start}"text": "a 5" nail{end}', "line 6 is not an answer"),
        (json.dumps(read_lines()[0], indent=2), "each on one line"),
    ):
        Path("out.jsonl").write_text(content)
        assert cause in ask()[1]
        assert Path("out.jsonl").read_text() == content


def run_after_two_answers(monkeypatch, action):
    add, added = AnswerStore.add_result, count(1)
    monkeypatch.setattr(
        AnswerStore, "add_result", lambda *arguments: (add(*arguments), next(added) == 2 and action())
    )


def test_moving_the_output_aborts_the_run(ask, monkeypatch):
    run_after_two_answers(monkeypatch, lambda: Path("out.jsonl").rename("moved.jsonl"))
    exit_code, stderr = ask()
    assert exit_code == 1
    assert "was moved or changed during the run" in stderr
    assert len(read_lines("moved.jsonl")) == 2
    assert not Path("out.jsonl").exists()
    assert "4 stored, 2 unchanged" in ask("-o", "moved.jsonl")[1]


def test_reordering_the_output_during_a_run_loses_no_line(ask, monkeypatch):
    def reverse():
        Path("out.jsonl").write_text("".join(reversed(Path("out.jsonl").read_text().splitlines(True))))

    ask()
    for name in ("in/00000.png", "in/00001.png"):
        noise(50, 70).save(name)
    run_after_two_answers(monkeypatch, reverse)
    assert "changed during the run" in ask()[1]
    assert len(read_lines()) == 8


def test_editing_csv_during_a_run_keeps_the_edit_and_the_answers(ask, monkeypatch):
    run_after_two_answers(monkeypatch, lambda: Path("out.csv").write_text("mine"))
    assert "edited during the run" in ask("-o", "out.csv")[1]
    assert Path("out.csv").read_text() == "mine"
    Path("out.csv").rename("mine.csv")
    assert "0 stored, 6 unchanged" in ask("-o", "out.csv")[1]
    assert len(read_rows("out.csv")) == 6


def test_reply_truncated_by_context_is_retried_with_larger_context(ask):
    for seed, path in enumerate(Path("in").iterdir()):
        noise(64, 64, seed).save(path)
    ask()
    context = read_lines()[0]["prompt_tokens"] + 3
    Path("out.jsonl").unlink()
    assert "6 cut short" in ask("-c", context)[1]
    assert "6 unchanged" in ask("-c", context, "-n", 20)[1]
    assert "6 stored" in ask("-c", context + 1)[1]
    assert "6 stored" in ask()[1]
    assert {line["completion_tokens"] for line in read_lines()} == {8}


def test_path_spellings_of_one_file_share_an_answer(shell, ask, arguments, tmp_path, monkeypatch):
    ask()
    noise(50, 70).save("in/00001.png")
    monkeypatch.chdir("in")
    flags = *arguments[2:], "-o", "../out.jsonl"
    assert "1 stored, 5 unchanged" in shell("mtmd", "ask", tmp_path / "in", ".", *flags)[2]
    assert [line["name"] for line in read_lines("../out.jsonl")] == [f"in/0000{n}.png" for n in range(6)]
    assert str(tmp_path) not in Path("../out.jsonl").read_text()


def test_relative_name_collision_keeps_both_answers(ask, tmp_path, monkeypatch):
    ask()
    before = read_lines()
    Path("other/in").mkdir(parents=True)
    noise(50, 70).save("other/in/00000.png")
    monkeypatch.chdir("other")
    assert "1 stored" in ask("-o", "../out.jsonl")[1]
    assert "1 unchanged" in ask("-o", "../out.jsonl")[1]
    *kept, added = read_lines("../out.jsonl")
    assert kept == before
    assert added["name"] == str(tmp_path / "other/in/00000.png")


@pytest.mark.slow
def test_run_killed_twice_matches_clean_run(ask, arguments):
    folders.fill(Path("in"), 40)
    flags = "-j", '{"type": "string", "minLength": 20, "maxLength": 20}', "-n", 99
    ask(*flags, "-o", "clean.jsonl")
    for _ in range(2):
        folders.wait_for_more(child := folders.start(*arguments, *flags), Path("out.jsonl"))
        folders.kill_with_its_children(child)
    assert ask(*flags)[0] == 0
    assert Path("out.jsonl").read_bytes() == Path("clean.jsonl").read_bytes()


def test_csv_output_resumes_and_restarts_after_deletion(ask):
    ask()
    ask("-o", "out.csv")
    assert "6 unchanged" in ask("-o", "out.csv")[1]
    assert read_rows("out.csv") == [
        {key: line[key] for key in ("name", "text", "finish_reason")} for line in read_lines()
    ]
    Path("out.csv").write_text("edited")
    assert "not as a run of mtmd ask left it" in ask("-o", "out.csv")[1]
    Path("out.csv").unlink()
    assert "6 stored" in ask("-o", "out.csv", "-p", "Why?")[1]


def test_csv_escapes_formulas_and_typed_values(tmp_path):
    escaped = [
        "=1+1",
        " @SUM(A1)",
        "- a list",
        "+1",
        "\t=A1",
        "007",
        "1/2",
        "1e5",
        "March 5",
        "TRUE",
        "$4.50",
        "'a",
        "1234567890" * 4 + "1234",
    ]
    plain = ['A "café",\nin 2 lines.', '{"total": 5}', "3 cats", "", "1" + "mar" * 5000 + "!"]
    with lock_output(path := tmp_path / "a.csv", ANSWER_TABLE) as table:
        write_csv(table, ("name", "text", "finish_reason"), (("=a", t, "") for t in escaped + plain))
    assert [row["text"] for row in read_rows(path)] == [f"'{text}" for text in escaped] + plain
    assert path.read_bytes().startswith(b'\xef\xbb\xbf"name","text","finish_reason"\r\n"\'=a"')


def test_version_1_resumes_without_srgb_conversion(ask):
    """The digests are those of the release. Only the fingerprint and the mtime come from this run."""
    shutil.copy(WIDE, "in/wide.png")
    ask("-o", "new.jsonl")
    [old] = read_lines(GOLDEN / "answers-v1.jsonl")
    old |= {"name": "in/wide.png", "file": "in/wide.png", "mtime_ns": Path("in/wide.png").stat().st_mtime_ns}
    old["mtmd"]["fingerprint"] = read_lines("new.jsonl")[0]["mtmd"]["fingerprint"]
    Path("out.jsonl").write_text(json.dumps(old) + "\n")
    assert "another choice of flags" in ask("--to-srgb")[1]
    assert "6 stored, 1 unchanged" in ask()[1]
    assert {key: read_lines()[0][key] for key in old.keys() - {"mtmd"}} | {"mtmd": old["mtmd"]} == old
    Path("out.jsonl").write_text(json.dumps(old | {"mtmd": {"version": 5}}) + "\n")
    assert "needs a newer mtmd" in ask()[1]


def test_mtmd_cli_suggests_ask_for_a_directory(shell, tmp_path):
    assert f"mtmd ask {tmp_path} -p" in shell("mtmd-cli", tmp_path, "What?")[2]


def test_ask_stage_pickles_without_its_models(tiny, chat):
    options = {"prompt": "Hi", "max_new_tokens": 8, "load_options": {"precision": "float32"}}
    batch = (stage := mtmd.AskStage(tiny("qwen3vl")[0], **options))({"path": [str(WIDE), "absent.png"]})
    assert list(batch["text"]) == [chat.generate("Hi", WIDE, max_new_tokens=8).text, ""]
    assert list(batch["finish_reason"]) == ["length", ""]
    assert batch["error"][1] == "absent.png: no such file"
    assert len(pickle.dumps(stage)) < 2000


@needs("ray")
def test_ray_output_matches_local_output(ask, arguments):
    ask("-o", "clean.jsonl")
    assert folders.start(*arguments, "--ray").wait() == 0
    assert sorted(read_lines(), key=lambda line: line["name"]) == read_lines("clean.jsonl")


def test_version_2_is_read(tmp_path):
    with lock_output(shutil.copy(GOLDEN / "answers-v2.jsonl", tmp_path), ANSWER_JOURNAL) as output:
        store = AnswerStore(output, 6, None, has_schema=False)
    [entry] = store.iter_entries()
    assert store.is_done(store.identify_input(str(tmp_path / entry["path"]), FileVersion.from_entry(entry)))
