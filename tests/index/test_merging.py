"""Vectors on their way to a database: merged folders, Parquet's columns and a query's vector."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import mtmd
from mtmd.index import catalogue
from mtmd.index.index import Index
from tests.index.conftest import found
from tests.support import CAT, GOLDEN, needs, noise
from tests.tools.media import pdf_bytes

pytestmark = [needs("pypdfium2"), needs("av")]
PAGE = "BT /F1 12 Tf 10 50 Td (quarterly turnips) Tj ET"


@pytest.fixture
def two(embed, monkeypatch, tmp_path):
    """Two projects, each with its own photos/cat.png."""
    embed()
    Path("other/photos").mkdir(parents=True)
    monkeypatch.chdir("other")
    noise(60, 60).save("photos/cat.png")
    Path("photos/a.pdf").write_bytes(pdf_bytes("", PAGE))
    shutil.copy(GOLDEN / "cat-rocket.mp4", "photos/clip.mp4")
    embed()
    monkeypatch.chdir(tmp_path)
    return "index", "other/index"


def by_place(*folders):
    return {
        place: index.vector_of(n)
        for index in map(Index, map(Path, folders))
        for n, place in enumerate(index.places())
    }


@pytest.mark.parametrize("is_large", [False, True])
def test_a_merged_folder_is_as_one_that_was_made_whole(shell, embed, two, siglip, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(catalogue, "_LEAST_INDEX_BYTES", 0)
    embed(inputs=".", output=".whole")
    with monkeypatch.context() as patch:
        patch.delattr("mtmd.checkpoint.loading.loader.Loader.open_model")
        assert "8 merged" in shell("mtmd", "embed", *two, "-o", "all")[2]
        assert "0 merged, 8 in more than one" in shell("mtmd", "embed", *two, "-o", "all")[2]
    assert bool(catalogue._kept(Path("all"))) == is_large
    torch.testing.assert_close(by_place("all"), by_place(*two), rtol=0, atol=0)
    assert {"photos/cat.png", str(Path("other/photos/cat.png").absolute())} <= set(
        mtmd.open_embeddings("all")
    )
    for query in (["turnips"], ["--image", CAT]):
        ours, whole = (
            [(h["path"], h.get("seconds"), h.get("snippet")) for h in found(shell, f, *query)]
            for f in ("all", ".whole")
        )
        assert ours == whole
    assert "0 stored, 8 unchanged" in embed("other/photos", output="all")


def test_newer_content_of_a_path_has_the_name_and_the_older_is_kept(shell, embed):
    embed(output="old")
    noise(60, 60).save("photos/cat.png")
    embed(output="new")
    older = mtmd.open_embeddings("old")["photos/cat.png"].values
    for inputs, output in ((("new", "old"), "a"), (("old", "new"), "b"), (("old", "new"), "old")):
        assert shell("mtmd", "embed", *inputs, "-o", output)[0] == 0
        merged = {name: embedding.values for name, embedding in mtmd.open_embeddings(output).items()}
        [alias] = [name for name in merged if "cat.png?digest=" in name]
        assert merged.pop(alias).equal(older)
        torch.testing.assert_close(merged, {n: e.values for n, e in mtmd.open_embeddings("new").items()})


def test_new_files_join_a_merge_by_its_model(shell, two):
    noise(40, 40).save("new.png")
    assert (
        "1 stored, 0 unchanged, 0 skipped, 8 merged"
        in shell("mtmd", "embed", *two, "new.png", "-o", "all")[2]
    )


def test_another_model_or_a_cut_shard_leaves_the_folder_as_it_was(shell, embed, two, tiny):
    embed(output="clip", model=tiny("clip")[0])
    before = Path("index/index.jsonl").read_bytes()
    assert "another model" in shell("mtmd", "embed", "clip", "-o", "index")[2]
    shard = min(Path("other/index").glob("shard*"))
    shard.write_bytes(shard.read_bytes()[:-4])
    assert (
        f"{shard.name}: cannot read it: it is cut off"
        in shell("mtmd", "embed", "other/index", "-o", "index")[2]
    )
    assert Path("index/index.jsonl").read_bytes() == before


@pytest.mark.parametrize("old", ["folder-v1", "folder-v2"])
def test_an_earlier_releases_folder_merges(shell, tmp_path, old):
    assert shell("mtmd", "embed", GOLDEN / old, "-o", tmp_path / "all")[0] == 0
    ours, theirs = (
        {n: e.values for n, e in mtmd.open_embeddings(f).items()} for f in (tmp_path / "all", GOLDEN / old)
    )
    torch.testing.assert_close(ours, theirs)


@needs("pyarrow")
def test_a_table_says_where_each_vector_is_from(shell, embed, two):
    from pyarrow.parquet import read_table

    shell("mtmd", "embed", "other/index", "-o", "a.parquet")
    embed(inputs="other/photos", output="b.parquet")
    [hit] = [hit for hit in found(shell, "other/index", "a rocket") if "seconds" in hit]
    query = torch.tensor(json.loads(shell("mtmd", "embed", "--text", "a rocket", "-m", "other/index")[1]))
    for file in ("a.parquet", "b.parquet"):
        rows = {(Path(r["path"]).name, r["page"], r["second"]): r for r in read_table(file).to_pylist()}
        assert list(rows)[:4] == [
            ("a.pdf", 1, None),
            ("a.pdf", 2, None),
            ("cat.png", None, None),
            ("clip.mp4", None, None),
        ]
        assert all(Path(row["path"]).is_file() for row in rows.values())
        assert len(rows) > 5
        shot = torch.tensor(rows["clip.mp4", None, hit["seconds"]]["vector"])
        assert float(shot @ query) == pytest.approx(hit["score"], abs=1e-4)


def test_a_sentences_vector_is_the_retrievers(shell, siglip):
    code, out, _ = shell("mtmd", "embed", "--text", "a cat", "--text", "a dog", "-m", siglip)
    expected = mtmd.load_retriever(siglip).encode_text(["a cat", "a dog"])
    torch.testing.assert_close(torch.tensor(list(map(json.loads, out.splitlines()))), expected)
    assert (code, shell("mtmd", "embed", "--text", " ")[0], shell("mtmd", "embed", "a.png")[0]) == (0, 2, 2)


def test_inspect_describes_a_folder(shell, two, siglip):
    facts = {line[:22].strip(): line[22:] for line in shell("mtmd", "inspect", "other/index")[1].splitlines()}
    expected = {
        "model": siglip.name,
        "items": "4",
        "pages": "2",
        "videos": "1",
        "pages with words": "1",
        "pool": "model",
    }
    assert expected.items() <= facts.items()
