"""`mtmd ocr` on the published Granite-Docling, with the public pages."""

import json
import re
import sys
from difflib import SequenceMatcher
from itertools import chain, pairwise

import torch
from PIL import Image, ImageDraw

import mtmd
from benchmarks.commands import CONVERT, MTMD, WHOLE_PROMPTS, llama_cpp
from benchmarks.harness import DOCLING, PAGES
from mtmd.generation.proposer import NgramProposer
from mtmd.media.pdf import text_layer
from mtmd.tasks.markdown.doctags import convert_doctags
from tests.tools import tiny_models
from tests.tools.documents import scanned, word_distance

MOST_TOKENS = 1500  # half as many again as the longest page needs


def saved(bench, page, kind):
    """The peers read no PDF, so they get a page at 144 dots an inch, as docling gives it."""
    picture = mtmd.read_image(page)
    (scanned(picture) if kind == "scan" else picture).save(path := bench.folder / f"{kind}.png")
    return path


def ocr(bench):
    """The whole command on one page, digital and scanned, against llama.cpp and transformers."""
    page = mtmd.pages(PAGES / "code_and_formula.pdf")[0]
    for kind in ("digital", "scan"):
        picture = saved(bench, page, kind)
        prompt = WHOLE_PROMPTS[DOCLING].format(CONVERT)
        commands = {
            "llama.cpp": llama_cpp(bench, DOCLING, prompt, MOST_TOKENS, picture),
            "mtmd": (MTMD, "ocr", picture if kind == "scan" else page.name),
        }
        rounds = [
            {name: bench.timed(*words) for name, words in commands.items()} for _ in range(bench.rounds)
        ]
        bench.table(f"A {kind} page", rounds, accuracy=False)
        peer = bench.timed(
            sys.executable, "-m", "benchmarks.transformers_answer", DOCLING, picture, CONVERT, MOST_TOKENS
        )
        print(f"\ntransformers, once: {peer['seconds']:.0f} s, and {peer['gigabytes']:.2f} GB")


def references(document):
    """Cut a document's reference where each page's own words begin."""
    words = re.findall(r"\w+", re.sub("<[^<>]*>", " ", document.with_suffix(".md").read_text()))
    own = [re.findall(r"\w+", text_layer(document, page.number - 1).text) for page in mtmd.pages(document)]
    page_of = [number for number, page in enumerate(own) for _ in page]
    blocks = SequenceMatcher(None, list(chain(*own)), words, autojunk=False).get_matching_blocks()
    matched = [(page_of[a + n], b + n) for a, b, size in blocks for n in range(size)]
    starts = [min(place for page, place in matched if page == number) for number in range(1, len(own))]
    return [" ".join(words[start:end]) for start, end in pairwise([0, *starts, None])]


@torch.inference_mode()
def transformers_reply(model, processor, picture, guess):
    """Its greedy reply. Guessed tokens are checked in the same pass, which only saves time."""
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": CONVERT}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[Image.open(picture).convert("RGB")], return_tensors="pt")
    prompt_ids = inputs.input_ids[0].tolist()
    proposer = NgramProposer(prompt_ids, processor.tokenizer.encode(guess))
    output, tokens, draft = model(**inputs, use_cache=True, logits_to_keep=1), [], []
    while len(tokens) < MOST_TOKENS:
        for used, token in enumerate(output.logits[0].argmax(1).tolist()):
            if token == processor.tokenizer.eos_token_id:
                return processor.decode(tokens)
            tokens.append(token)
            if draft[used : used + 1] != [token]:
                break
        cache, draft = output.past_key_values, proposer.propose_tokens(prompt_ids + tokens, 15, spare=4)
        if spare := cache.get_seq_length() - (inputs.input_ids.shape[1] + len(tokens) - 1):
            cache.crop(-spare)
        output = model(torch.tensor([[tokens[-1], *draft]]), past_key_values=cache, use_cache=True)
    return processor.decode(tokens)


def ocr_accuracy(bench):
    """Each page's word edit distance to its reference, beside that of transformers in float32."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    reader = mtmd.load_ocr(threads=bench.threads, progress=False)
    model = AutoModelForImageTextToText.from_pretrained(DOCLING, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(DOCLING)
    print("\n| page | kind | mtmd | transformers |\n" + "| --- " * 4 + "|")
    for document in sorted(path.with_suffix(".pdf") for path in PAGES.glob("*.md")):
        for page, reference in zip(mtmd.pages(document), references(document), strict=True):
            for kind in ("digital", "scan"):
                picture, name = saved(bench, page, kind), f"{document.stem}, {page.number}"
                [ours] = reader.read([picture if kind == "scan" else page])
                texts = (
                    ours.markdown,
                    convert_doctags(transformers_reply(model, processor, picture, ours.raw)),
                )
                (bench.folder / f"{name}, {kind}.json").write_text(json.dumps([*texts, ours.raw]))
                distances = " | ".join(f"{word_distance(text, reference):.3f}" for text in texts)
                print(f"| {name} | {kind} | {distances} |", flush=True)


def ocr_job(bench):
    """Scans together against in turn, and memory from 10 pages to 100 with a tiny random model."""
    pictures = [scanned(mtmd.read_image(page)) for page in mtmd.pages(PAGES / "multi_page.pdf", select="1-4")]
    pictures[0].save(scans := bench.folder / "scans.tiff", save_all=True, append_images=pictures[1:])
    seconds = [bench.timed(MTMD, "ocr", scans, "-np", together)["seconds"] for together in (1, 4)]
    print("\nFour scans: {:.0f} s in turn, and {:.0f} s together.".format(*seconds))
    tiny_models.qwen3vl(model := bench.folder / "tiny-qwen3vl")
    quick = "-m", model, "--image-max-tokens", 16, "-c", 200
    ImageDraw.Draw(short := Image.new("RGB", (400, 500), "white")).text(
        (40, 60), "Harbour report", "black", font_size=40
    )
    for count in (10, 100):
        short.save(path := bench.folder / "short.tiff", save_all=True, append_images=[short] * (count - 1))
        (output := bench.folder / "short.md").unlink(missing_ok=True)
        _, seconds, peak = bench.mtmd("ocr", path, "-o", output, *quick)
        print(f"{count} pages: {seconds:.0f} s, and a peak of {peak:.0f} MB.")


SUITES = ocr, ocr_accuracy, ocr_job
