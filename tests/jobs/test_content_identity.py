"""Every job identifies an input by its content, and never loses the only copy of a result."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import mtmd
from mtmd.jobs.transcription_task import TranscriptionTask
from mtmd.media.audio import file_of
from mtmd.tasks.ocr.ocr import Ocr, OcrPage
from tests.support import WHISPER, needs, noise
from tests.tools.media import pdf_bytes
from tests.tools.tiny_listeners import write_wav

MTIME = 1_700_000_000


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_image(path, seed):
    """All of these have the same size and modification time."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    noise(64, 64, seed).save(path, "BMP")
    os.utime(path, (MTIME, MTIME))


def swap_files(first, second):
    for old, new in ((first, "spare"), (second, first), ("spare", second)):
        Path(old).rename(new)


def create_runner(shell, *fixed_arguments):
    def run(*arguments):
        exit_code, _, stderr = shell("mtmd", *fixed_arguments, *arguments)
        assert exit_code == 0, stderr
        return stderr

    return run


@pytest.mark.hub
@needs("av")
class TestTranscripts:
    @pytest.fixture
    def transcribe(self, shell, monkeypatch):
        """A recording's transcript is the word at the end of its file."""

        def read_words(_, recordings):
            return (Path(file_of(audio)).read_bytes()[-8:].strip() for audio in recordings)

        monkeypatch.setattr(TranscriptionTask, "iter_results", read_words)
        return create_runner(shell, "transcribe", "-m", WHISPER)

    def write_recording(self, path, word):
        (path := Path(path)).parent.mkdir(exist_ok=True)
        path.write_bytes(write_wav(path).read_bytes()[:-8] + word.ljust(8).encode())
        os.utime(path, (MTIME, MTIME))

    def read_transcripts(self, directory="out"):
        return {path.name: path.read_text() for path in Path(directory).glob("*.txt")}

    def test_deleted_recording_with_same_relative_name_keeps_its_transcript(self, transcribe, tmp_path):
        for day in ("monday", "tuesday"):
            self.write_recording(tmp_path / day / "REC001.wav", day)
            os.chdir(tmp_path / day)
            transcribe("REC001.wav", "-o", "../out/")
            Path("REC001.wav").unlink()
        assert self.read_transcripts("../out") == {"REC001.txt": "monday", "REC001.wav.txt": "tuesday"}

    @pytest.mark.parametrize("output", ["out/", "out/REC001.txt"])
    def test_new_content_at_same_path_keeps_the_earlier_transcript(self, transcribe, output):
        for day in ("monday", "tuesday"):
            self.write_recording("card/REC001.wav", day)
            stderr = transcribe("card/REC001.wav", "-o", output)
        assert "kept as REC001.old-1.txt" in stderr
        assert self.read_transcripts() == {"REC001.txt": "tuesday", "REC001.old-1.txt": "monday"}
        assert "0 stored, 1 unchanged" in transcribe("card/REC001.wav", "-o", output)

    def test_earlier_transcript_is_kept_after_a_run_in_another_format(self, transcribe):
        self.write_recording("in/a.wav", "monday")
        transcribe("in", "-o", "out/")
        transcribe("in", "-o", "out/", "--format", "srt")
        self.write_recording("in/a.wav", "tuesday")
        transcribe("in", "-o", "out/")
        assert self.read_transcripts() == {"a.txt": "tuesday", "a.old-1.txt": "monday"}

    def test_other_options_replace_the_transcript_without_a_backup(self, transcribe):
        self.write_recording("in/a.wav", "monday")
        transcribe("in", "-o", "out/")
        assert "1 stored" in transcribe("in", "-o", "out/", "-l", "en")
        assert self.read_transcripts() == {"a.txt": "monday"}

    def test_transcripts_follow_swapped_recordings(self, transcribe):
        self.write_recording("in/1.wav", "first")
        self.write_recording("in/2.wav", "second")
        transcribe("in", "-o", "out/")
        swap_files("in/1.wav", "in/2.wav")
        assert "0 stored, 0 unchanged, 0 skipped, 2 moved" in transcribe("in", "-o", "out/")
        assert self.read_transcripts() == {"1.txt": "second", "2.txt": "first"}

    def test_edited_output_of_another_recording_is_not_reported_as_unchanged(self, transcribe, shell):
        for day in ("monday", "tuesday"):
            self.write_recording(f"{day}.wav", day)
            transcribe(f"{day}.wav", "-o", "out.txt")
        Path("out.txt").write_text("tuesday, corrected")
        for _ in range(2):
            stderr = shell("mtmd", "transcribe", "monday.wav", "-m", WHISPER, "-o", "out.txt")[2]
            assert "out.txt: not replaced" in stderr
            os.utime("monday.wav")
        assert "0 stored, 1 unchanged" in transcribe("tuesday.wav", "-o", "out.txt")

    def test_correction_survives_touch_and_rename(self, transcribe):
        self.write_recording("in/a.wav", "monday")
        transcribe("in", "-o", "out/")
        Path("out/a.txt").write_text("corrected")
        os.utime("in/a.wav")
        assert "0 stored, 1 unchanged" in transcribe("in", "-o", "out/")
        Path("in/a.wav").rename("in/b.wav")
        transcribe("in", "-o", "out/")
        assert self.read_transcripts() == {"a.txt": "corrected", "b.txt": "corrected"}


@needs("pypdfium2")
class TestPages:
    @pytest.fixture
    def ocr(self, shell, tiny, monkeypatch):
        """A page's Markdown is its text layer."""
        import pypdfium2

        def read_text_layers(_, pages):
            for page in pages:
                path, _, number = page.name.partition("#page=")
                with pypdfium2.PdfDocument(path) as document:
                    text = document[int(number) - 1].get_textpage().get_text_range()
                yield OcrPage(page.name, text, text, "stop", ())

        monkeypatch.setattr(Ocr, "read", read_text_layers)
        return create_runner(shell, "ocr", "-m", tiny("qwen3vl")[0])

    def write_pdf(self, path, words):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_bytes(pdf_bytes(*(f"BT /F1 9 Tf 9 50 Td ({word}) Tj ET" for word in words)))
        os.utime(path, (MTIME, MTIME))

    def read_words(self, path):
        return "".join(line for line in Path(path).read_text().splitlines() if not line.startswith("<!--"))

    def downgrade_journal(self):
        entries = map(json.loads, (journal := Path(".out.md.jsonl")).read_text().splitlines())
        entries = [{k: v for k, v in e.items() if k not in ("digest", "inode", "ctime_ns")} for e in entries]
        journal.write_text(
            "".join(json.dumps(e | {"mtmd": e["mtmd"] | {"version": 1}}) + "\n" for e in entries)
        )

    def test_deleted_document_of_a_version_1_journal_keeps_its_pages(self, ocr):
        """The other document has the same size and modification time."""
        self.write_pdf("a.pdf", "ab")
        self.write_pdf("b.pdf", "xy")
        ocr("a.pdf", "b.pdf", "-o", "out.md")
        self.downgrade_journal()
        Path("a.pdf").unlink()
        assert "0 stored, 2 unchanged" in ocr("b.pdf", "-o", "out.md")
        assert self.read_words("out.md") == "abxy"

    def test_touched_document_keeps_its_earlier_pages(self, ocr):
        self.write_pdf("a.pdf", "abcdef")
        ocr("a.pdf", "--pages", "1-3", "-o", "out.md")
        os.utime("a.pdf")
        assert "3 stored" in ocr("a.pdf", "--pages", "4-6", "-o", "out.md")
        assert self.read_words("out.md") == "abcdef"

    @pytest.mark.parametrize("copy_function", [os.rename, shutil.copyfile])
    def test_renamed_document_appears_once_and_in_its_position(self, ocr, copy_function):
        self.write_pdf("old/a.pdf", "ab")
        self.write_pdf("z.pdf", "z")
        ocr("old/a.pdf", "z.pdf", "-o", "out.md")
        copy_function("old/a.pdf", "b.pdf")
        shutil.rmtree("old")
        assert "0 stored, 0 unchanged, 0 skipped, 2 moved" in ocr("b.pdf", "-o", "out.md")
        assert self.read_words("out.md") == "abz"
        assert "a.pdf" not in Path("out.md").read_text()

    def test_renamed_document_of_a_version_1_journal_appears_once(self, ocr):
        self.write_pdf("a.pdf", "ab")
        ocr("a.pdf", "-o", "out.md")
        self.downgrade_journal()
        Path("a.pdf").rename("b.pdf")
        assert "0 stored" in ocr("b.pdf", "-o", "out.md")
        assert self.read_words("out.md") == "ab"

    @pytest.mark.parametrize("output", ["out/", "out/scan.md"])
    def test_renamed_directory_keeps_its_pages_when_its_path_is_reused(self, ocr, output):
        self.write_pdf("inbox/scan.pdf", "abc")
        ocr("inbox", "-o", output)
        Path("inbox").rename("archive")
        self.write_pdf("inbox/scan.pdf", "xy")
        ocr("inbox", "-o", output)
        ocr("inbox", "-o", output)
        markdown = {path.name: self.read_words(path) for path in Path("out").glob("*.md")}
        assert markdown == {"scan.md": "xy", "scan.old-1.md": "abc"}

    def test_pages_follow_swapped_documents(self, ocr):
        self.write_pdf("in/1.pdf", "abc")
        self.write_pdf("in/2.pdf", "xy")
        ocr("in", "-o", "out/")
        swap_files("in/1.pdf", "in/2.pdf")
        assert "0 stored" in ocr("in", "-o", "out/")
        markdown = {path.name: self.read_words(path) for path in Path("out").glob("*.md")}
        assert markdown == {"1.md": "xy", "2.md": "abc"}


class TestAnswers:
    @pytest.fixture
    def ask(self, shell, tiny):
        write_image("in/1.bmp", 1)
        write_image("in/2.bmp", 2)
        run = create_runner(shell, "ask", "-m", tiny("qwen3vl")[0], "-p", "Hi", "-n", 2, "-o", "out.jsonl")
        run("in")
        corrected = [entry | {"text": f"about {entry['name']}"} for entry in self.read_entries()]
        Path("out.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in corrected))
        return run

    def read_entries(self):
        return list(map(json.loads, Path("out.jsonl").read_text().splitlines()))

    def read_texts(self):
        return sorted((entry["name"], entry["text"]) for entry in self.read_entries())

    def test_correction_survives_touch(self, ask):
        os.utime("in/1.bmp")
        assert "0 stored, 2 unchanged" in ask("in")
        assert self.read_texts() == [("in/1.bmp", "about in/1.bmp"), ("in/2.bmp", "about in/2.bmp")]

    def test_corrections_follow_renumbered_files(self, ask):
        swap_files("in/1.bmp", "in/2.bmp")
        assert "0 stored" in ask("in")
        assert self.read_texts() == [("in/1.bmp", "about in/2.bmp"), ("in/2.bmp", "about in/1.bmp")]

    def test_corrections_follow_a_renamed_directory(self, ask):
        Path("in").rename("new")
        assert "0 stored" in ask("new")
        assert self.read_texts() == [("new/1.bmp", "about in/1.bmp"), ("new/2.bmp", "about in/2.bmp")]

    @pytest.fixture
    def duplicate(self, ask):
        """`in/3.bmp` has the content of `in/1.bmp`, and another answer."""
        shutil.copy("in/1.bmp", "in/3.bmp")
        ask("in")
        corrected = [entry | {"text": f"about {entry['name']}"} for entry in self.read_entries()]
        Path("out.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in corrected))

    def test_deleted_file_keeps_its_correction_when_its_duplicate_is_touched(self, ask, duplicate):
        expected = self.read_texts()
        Path("in/1.bmp").unlink()
        os.utime("in/3.bmp")
        ask("in")
        assert self.read_texts() == expected

    def test_duplicates_keep_their_own_corrections_in_a_copied_directory(self, ask, duplicate):
        shutil.copytree("in", "new")
        ask("new")
        assert self.read_texts()[3:] == [(f"new/{n}.bmp", f"about in/{n}.bmp") for n in (1, 2, 3)]

    def test_other_content_of_equal_size_and_time_is_asked_again(self, ask):
        write_image("in/1.bmp", 3)
        assert "1 stored, 1 unchanged" in ask("in")


class TestIndexes:
    @pytest.fixture
    def embed(self, shell, tiny):
        return create_runner(shell, "embed", "-m", tiny("siglip")[0], "--precision", "float32")

    @pytest.fixture
    def cards(self, embed):
        """The indexes of two memory cards with one mount point and equal file names."""
        for card in range(2):
            for number in range(3):
                write_image(f"card/{number}.bmp", 3 * card + number)
            embed("card", "-o", f"index{card}")
        return "index0", "index1"

    def read_vectors(self, directory):
        return {name: embedding.values for name, embedding in mtmd.open_embeddings(directory).items()}

    def test_vectors_follow_renumbered_files(self, embed):
        write_image("in/1.bmp", 1)
        write_image("in/2.bmp", 2)
        embed("in", "-o", "index")
        first, second = self.read_vectors("index").values()
        swap_files("in/1.bmp", "in/2.bmp")
        assert "0 stored" in embed("in", "-o", "index")
        torch.testing.assert_close(self.read_vectors("index"), {"in/1.bmp": second, "in/2.bmp": first})

    def test_unchanged_files_are_not_hashed(self, embed, monkeypatch):
        write_image("in/1.bmp", 1)
        embed("in", "-o", "index")
        os.utime("in/1.bmp")
        embed("in", "-o", "index")
        monkeypatch.delattr("mtmd.jobs.journal.inputs._compute_digest")
        assert "0 stored, 1 unchanged" in embed("in", "-o", "index")

    def test_following_duplicates_takes_linear_work(self, embed, monkeypatch):
        file_count = 40
        for number in range(file_count):
            write_image(f"in/{number}.bmp", 1)
        embed("in", "-o", "index")
        Path("in").rename("new")
        monkeypatch.setattr("mtmd.jobs.journal.file_tracking.is_missing", spy := Mock(return_value=True))
        assert f"{file_count} moved" in embed("new", "-o", "index")
        assert spy.call_count <= 2 * file_count
        assert len(self.read_vectors("index")) == file_count

    @pytest.mark.parametrize("keeps_mount_point", [False, True])
    @pytest.mark.parametrize("original", ["disk/1.bmp", "disk/photos/1.bmp"])
    def test_original_on_an_unmounted_disk_stays(self, embed, original, keeps_mount_point):
        write_image(original, 1)
        embed("disk", "-o", "index")
        shutil.copy2(original, "copy.bmp")
        Path("disk").rename("unmounted")
        if keeps_mount_point:
            Path("disk").mkdir()
        assert "0 stored" in embed("copy.bmp", "-o", "index")
        assert list(self.read_vectors("index")) == [original, "copy.bmp"]

    def test_merge_keeps_every_content_of_a_path(self, shell, embed, cards):
        assert "6 merged" in shell("mtmd", "embed", *cards, "-o", "all")[2]
        assert "0 merged" in shell("mtmd", "embed", *cards, "-o", "all")[2]
        merged = mtmd.open_embeddings("all")
        for card in cards:
            for embedding in mtmd.open_embeddings(card).values():
                assert merged.search(embedding, k=1)[0][1] == pytest.approx(1)
        assert len(merged.search(embedding, k=10)) == 6

    def test_either_card_can_be_embedded_again_after_a_merge(self, shell, embed, cards):
        shell("mtmd", "embed", *cards, "-o", "all")
        expected = self.read_vectors("all")
        for card in range(2):
            for number in range(3):
                write_image(f"card/{number}.bmp", 3 * card + number)
            assert "0 stored, 3 unchanged" in embed("card", "-o", "all")
            torch.testing.assert_close(self.read_vectors("all"), expected)

    def test_table_keeps_every_content_of_a_path(self, shell, cards):
        assert "6 vectors" in shell("mtmd", "embed", *cards, "-o", "all.npy")[2]
