"""`mtmd embed` with a retriever, and `mtmd search` over what it wrote."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional

import mtmd
from mtmd.index import catalogue, writer
from mtmd.index.pruning import prune
from mtmd.tasks.retrieval import vectors
from tests.index.conftest import as_an_earlier_release_wrote_it, hits
from tests.support import CAT, GOLDEN, ROCKET, ROOT, WIDE, needs, noise, relative_error
from tests.tools import folders
from tests.tools.media import pdf_bytes


def test_a_sentence_ranks_as_transformers_does(shell, embed, tiny):
    embed()
    theirs, names = tiny("siglip")[1], sorted(map(str, Path("photos").iterdir()))
    cosines = theirs.of_pictures(list(map(mtmd.read_image, names))) @ theirs.of_texts(["a cat"])[0]
    expected = sorted(zip(names, cosines.tolist(), strict=True), key=lambda hit: -hit[1])[:3]
    found = hits(shell, "index", "-k", 3, "A cat")
    assert found == [(name, pytest.approx(score, abs=2e-4)) for name, score in expected]
    as_json = json.loads(shell("mtmd", "search", "index", "A cat", "-k", 3, "--json")[1])
    assert as_json == [
        {"name": name, "score": pytest.approx(score, abs=1e-4), "path": str(Path(name).resolve())}
        for name, score in found
    ]


def test_a_picture_finds_itself_from_another_directory_and_is_drawn(shell, embed, monkeypatch):
    embed()
    monkeypatch.chdir("photos")
    assert hits(shell, "../index", "--image", ROCKET, "--plot", "sheet.png")[0] == ("photos/rocket.jpg", 1.0)
    middle = np.asarray(Image.open("sheet.png"))[100:150, 100:150].mean((0, 1))
    assert np.abs(middle - np.asarray(Image.open(ROCKET))[140:270, 255:400].mean((0, 1))).max() < 15


@needs("pypdfium2")
def test_each_page_is_an_item(shell, embed):
    Path("photos/report.pdf").write_bytes(pdf_bytes("", "0 0 50 50 re f"))
    embed()
    page = "photos/report.pdf#page=2"
    assert hits(shell, "index", "--image", page)[0] == (page, 1.0)


def test_a_copy_is_a_duplicate_and_another_spelling_is_not(shell, embed):
    shutil.copy(CAT, "photos/copy.png")
    Path("photos/link.png").symlink_to("cat.png")
    embed()
    embed(inputs=Path("photos").absolute())
    stored = mtmd.open_embeddings("index")
    assert (len(stored), len(stored.search(stored["photos/cat.png"], k=99))) == (6, 5)
    assert stored.duplicates(0.9999) == [["photos/cat.png", "photos/copy.png"]]
    assert hits(shell, "index", "--duplicates", "--threshold", 1) == [
        ("photos/cat.png", 1),
        ("photos/copy.png", 1),
    ]


def test_any_pooled_folder_is_searched_around_its_mean(shell, embed, tiny_gguf):
    embed("--pool", "mean", "--image-max-tokens", 9, model=tiny_gguf)
    names, matrix = mtmd.open_embeddings("index").matrix()
    centred = functional.normalize(matrix - matrix.mean(0))
    expected = dict(zip(names, (centred @ centred[0]).tolist(), strict=True))
    assert dict(hits(shell, "index", "--image", names[0])) == pytest.approx(expected, abs=2e-4)
    code, _, err = shell("mtmd", "search", "index", "a cat")
    assert (code, "which no sentence can be compared with" in err) == (1, True)


def test_qwens_embedding_model_fills_and_searches_a_folder(shell, embed, tiny):
    folder = tiny("qwen3vl_embedding")[0]
    embed("--pool", "model", model=folder)
    retriever, stored = mtmd.load_retriever(folder, precision="float32"), mtmd.open_embeddings("index")
    assert relative_error(stored["photos/wide.png"], retriever.encode_media([WIDE])) < 1e-5
    expected = stored.search(retriever.encode_text(["a cat"]))
    assert dict(hits(shell, "index", "a cat")) == pytest.approx(dict(expected), abs=2e-4)


def test_the_model_may_move_but_not_change(shell, embed, siglip, tiny):
    embed(model=shutil.copytree(siglip, "model"))
    Path("model").rename("moved")
    assert "give the model that it was made with" in shell("mtmd", "search", "index", "a cat")[2]
    assert len(hits(shell, "index", "a cat", "-m", "moved")) == 4
    tuned = mtmd.load_model(siglip)
    tuned.projector.probe.data += 1
    tuned.save("tuned")
    for other in ("tuned", tiny("clip")[0]):
        assert "other weights" in shell("mtmd", "search", "index", "--image", CAT, "-m", other)[2]


def test_a_folder_of_tokens_and_a_bad_vector_are_refused(embed):
    with pytest.raises(mtmd.MediaError, match="not one vector an item"):
        mtmd.open_embeddings(GOLDEN / "folder-v1").search(torch.ones(4))
    embed()
    for vector in ("a cat", torch.ones(3), torch.zeros(64), [None] * 64, torch.ones(2, 64)):
        with pytest.raises(mtmd.MediaError):
            mtmd.open_embeddings("index").search(vector)


def test_a_matrix_has_its_names_beside_it(embed, siglip):
    embed(output="all.npy")
    names = json.loads(Path("all.names.json").read_text())["names"]
    assert names == sorted(map(str, Path("photos").iterdir()))
    expected = mtmd.load_retriever(siglip, precision="float32").encode_media(names)
    assert relative_error(np.load("all.npy"), expected) < 1e-5
    assert sorted(os.listdir()) == ["all.names.json", "all.npy", "photos"]  # noqa: PTH208
    embed(inputs=CAT, output="all.npy")
    assert not Path("all.names.json").exists()


@needs("pyarrow")
def test_duckdb_searches_the_parquet_file(shell, embed):
    import duckdb

    embed()
    embed(output="direct.parquet")
    assert shell("mtmd", "embed", "index", "-o", "exported.parquet")[0] == 0
    stored = mtmd.open_embeddings("index")
    query = stored["photos/cat.png"].values[0]
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for file in ("direct", "exported"):
        found = connection.sql(
            f"select name, list_cosine_similarity(vector, ?::float[]) from '{file}.parquet'",
            params=[query.tolist()],
        )
        assert dict(found.fetchall()) == pytest.approx(dict(stored.search(query)), abs=1e-5)


class Killed(BaseException):
    pass


def test_pruning_is_safe_wherever_it_is_killed(embed, monkeypatch):
    embed()
    Path("photos/tall.png").unlink()
    noise(50, 50).save("photos/wide.png")
    embed()
    before = {name: found.values for name, found in mtmd.open_embeddings("index").items()}
    for fatal in count():
        folder, steps = Path(shutil.copytree("index", f"index-{fatal}")), count()

        def step(change, steps=steps, fatal=fatal):
            def changed(*arguments, **options):
                if next(steps) >= fatal:
                    raise Killed
                return change(*arguments, **options)

            return changed

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, step(getattr(Path, name)))
            try:
                with writer.open_writer(folder) as opened:
                    prune(opened, [])
                break
            except Killed:
                pass
        stored = mtmd.open_embeddings(folder)
        assert set(before) - set(stored) <= {"photos/tall.png"}
        assert all(torch.equal(found.values, before[name]) for name, found in stored.items())
        assert "0 stored, 3 unchanged" in embed("--prune", output=folder)
        shards = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".tmp")]
        assert (len(shards), len(mtmd.open_embeddings(folder))) == (2, 3)
    assert fatal >= 3
    assert "1 forgotten" in embed("--prune")
    assert "0 forgotten, 0.0 MB freed" in embed("--prune")


def test_pruning_keeps_what_it_only_cannot_see(shell, embed, siglip, monkeypatch):
    embed()
    as_an_earlier_release_wrote_it("index")
    index = Path("index/index.jsonl")
    lines = [
        {k: v for k, v in json.loads(line).items() if k != "path"} for line in index.read_text().splitlines()
    ]
    index.write_text("".join(f"{json.dumps(line)}\n" for line in lines))  # as the first release wrote them
    Path("unmounted").mkdir()
    monkeypatch.chdir("unmounted")
    assert "0 forgotten" in embed("--prune", inputs=CAT, output="../index")
    assert "no images" in shell("mtmd", "embed", ".", "-m", siglip, "-o", "../index", "--prune")[2]


def test_pruning_keeps_a_disk_that_is_not_mounted(shell, embed, siglip):
    for folder in ("photos/album", "photos/mount", "disk/2024", "elsewhere"):
        folders.fill(Path(folder), 2)
    flags = "-m", siglip, "-o", "index", "--precision", "float32", "--prune"
    shell("mtmd", "embed", "photos", "disk", "elsewhere", *flags)
    for folder in ("photos/album", "photos/mount", "disk", "elsewhere"):
        shutil.rmtree(folder)
    Path("photos/mount").mkdir()
    Path("photos/mount/NOT_MOUNTED").touch()
    Path("photos/cat.png").unlink()
    code, _, err = shell("mtmd", "embed", ".", "disk", *flags[:-1], "-q")
    assert (code, "disk: no such file" in err) == (1, True)
    err = shell("mtmd", "embed", "photos", "disk", *flags)[2]
    assert ("3 forgotten" in err, "6 kept" in err) == (True, True)
    assert "2 forgotten" in shell("mtmd", "embed", ".", "disk", *flags)[2]


def test_pruning_follows_a_project_that_has_moved(embed, tmp_path, monkeypatch):
    Path("first").mkdir()
    Path("photos").rename("first/photos")
    monkeypatch.chdir("first")
    embed()
    monkeypatch.chdir((tmp_path / "first").rename(tmp_path / "second"))
    Path("photos/cat.png").unlink()
    assert "1 forgotten" in embed("--prune")


def test_pruning_needs_room_for_one_shard(embed, monkeypatch):
    def size():
        return sum(path.stat().st_size for path in Path("index").glob("shard-*"))

    folders.fill(Path("photos"), 20)
    monkeypatch.setattr(writer, "_SHARD_ITEMS", 4)
    monkeypatch.setattr(writer, "_SOONEST_SECONDS", 60)
    embed()
    before = {name: found.values for name, found in mtmd.open_embeddings("index").items()}
    for name in list(before)[::4]:
        Path(name).unlink()
    sizes, append = [size()], writer.Writer.append_entries
    monkeypatch.setattr(writer.Writer, "append_entries", lambda *args: sizes.append(size()) or append(*args))
    assert "6 forgotten" in embed("--prune")
    assert (len(sizes), max(sizes) < sizes[0] * 7 / 6, size() < sizes[0] * 0.8) == (7, True, True)
    assert all(
        torch.equal(found.values, before[name]) for name, found in mtmd.open_embeddings("index").items()
    )


def test_an_index_joins_other_inputs_in_a_table(shell, embed, siglip, tiny):
    embed("--dtype", "float16", "--no-to-srgb")
    folders.fill(Path("receipts"), 2)
    assert (
        shell("mtmd", "embed", "index", "receipts", Path("photos/cat.png").absolute(), "-o", "all.npy")[0]
        == 0
    )
    names = json.loads(Path("all.names.json").read_text())["names"]
    assert names == sorted(str(path) for folder in ("photos", "receipts") for path in Path(folder).iterdir())
    expected = mtmd.load_retriever(siglip, precision="float32", to_srgb=False).encode_media(names)
    assert relative_error(np.load("all.npy"), expected) < 1e-3

    embed(inputs="receipts", output="other", model=tiny("clip")[0])
    assert "another model" in shell("mtmd", "embed", "index", "other", "-o", "all.npy")[2]
    assert "another model" in shell("mtmd", "embed", "index", CAT, "-m", tiny("clip")[0], "-o", "all.npy")[2]
    assert "is an embedding index" in shell("mtmd", "transcribe", "index", "-o", "new/")[2]


def test_a_large_folders_catalogue_is_only_a_copy(embed, monkeypatch):
    monkeypatch.setattr(catalogue, "_LEAST_INDEX_BYTES", 0)
    embed()
    kept, old = Path("index", catalogue.FILE), Path("index", catalogue.FILE).read_bytes()
    noise(50, 50).save("photos/new.png")
    embed()
    query, results = torch.arange(64.0), []
    for content in (kept.read_bytes(), old, b"damaged"):
        kept.write_bytes(content)
        results.append(mtmd.open_embeddings("index").search(query))
    assert len(results[0]) == 5
    assert results[0] == results[1] == results[2]


@given(st.integers(0, 999), st.integers(1, 40), st.floats(0.5, 0.99))
def test_ranks_and_groups_equal_a_plain_search(seed, size, threshold):
    generator = torch.Generator().manual_seed(seed)
    matrix = functional.normalize(torch.randn(size, 3, generator=generator))
    places = torch.randperm(size, generator=generator).split(7)
    found = vectors.Vectors([vectors.VectorBlock(matrix[p], torch.arange(len(p)), p) for p in places], 3)
    ranked = [cosine for _, cosine in vectors.iter_ranked(found.compute_cosines(matrix[0]), 3)]
    assert ranked == pytest.approx(sorted((matrix @ matrix[0]).tolist(), reverse=True), abs=1e-5)

    linked = (matrix @ matrix.T >= threshold - 1e-5).float()
    for _ in range(6):
        linked = (linked @ linked > 0).float()
    expected = {tuple(row.nonzero().flatten().tolist()) for row in linked if row.sum() > 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vectors, "_TILE", 9)
        unit = found.gather_normalized(torch.arange(size))
        linked = vectors.find_components(size, lambda a, b: unit[a] @ unit[b].T >= threshold - 1e-5)
        assert set(map(tuple, linked)) == expected


def test_version_2_opens():
    stored = mtmd.open_embeddings(GOLDEN / "folder-v2")
    alone = mtmd.Embedding.load(GOLDEN / "embedding-v2.safetensors")
    assert (list(stored), alone.pool, alone.values.shape) == (["wide.png", "tall.png"], "model", (1, 64))
    assert stored.search(alone)[0] == ("wide.png", pytest.approx(1))


@needs("ray")
def test_ray_stores_the_same_vectors(embed, siglip):
    embed()
    flags = "-m", siglip, "-o", "on-ray", "--precision", "float32", "--ray"
    assert folders.start("embed", "photos", *flags).wait() == 0
    folders.assert_same_set("on-ray", "index")


@pytest.mark.hub
def test_the_readmes_two_commands_find_the_rocket(shell, tmp_path):
    assert shell("mtmd", "embed", ROOT / "examples", "-o", tmp_path / "index")[0] == 0
    assert hits(shell, tmp_path / "index", "a rocket on a launch pad")[0][0] == str(ROCKET)
