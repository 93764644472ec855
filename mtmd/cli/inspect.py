"""`mtmd inspect`. Without --plot it reads headers only, so it is quick for a tower of any size."""

import argparse
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtmd.cli import options
from mtmd.cli.running import one_line
from mtmd.errors import MediaError
from mtmd.types import Layout, Overview, TileGrid, VideoFrames

if TYPE_CHECKING:
    from torch import Tensor

    from mtmd.checkpoint.loading.lazy_model import CheckpointModel
    from mtmd.encoding.encoder import Encoder
    from mtmd.kernels.interface import Kernels
    from mtmd.preprocess.items import PixelItem
    from mtmd.preprocess.patches import Patches

SUMMARY = "show a tower's sizes, tensors and kernels, and a picture's token count; or what an index holds"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{options.TOWER_HELP}; or an index")
    parser.add_argument("media", nargs="?", metavar="MEDIA", help="a picture")
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    parser.add_argument("--plot", metavar="FILE.png", help="draw MEDIA's tokens, windows and embeddings")
    options.add_tower_options(parser)
    options.add_media_options(parser)


def command(args: argparse.Namespace) -> int:
    from mtmd.cli.typed import warn_of_unread_stdin
    from mtmd.index.manifest import is_folder_of_embeddings
    from mtmd.preprocess.items import SoundItem

    if is_folder_of_embeddings(args.model):
        if args.media or args.plot or args.tensors:
            args.usage_error("an index takes no MEDIA, --plot or --tensors")
        _print(_index_facts(Path(args.model)))
        return 0
    if args.plot and (args.media is None or not args.plot.lower().endswith(".png")):
        args.usage_error("--plot needs MEDIA, and a name that ends in .png")
    loader = options.loader(args)
    kernels, lazy_model = loader.prepare_kernels(), loader.open_model(args.model)
    checkpoint = lazy_model.checkpoint
    tensors = lazy_model.family.list_tower_tensors(checkpoint)
    facts = _tower_facts(lazy_model, tensors)
    facts |= _kernel_facts(kernels, args.precision)
    if args.media is not None:
        item = loader.build_preprocessor(lazy_model).decode(
            options.opener(args, [args.media]).one(args.media), options.budget(args)
        )
        facts |= _media_facts(item.layout)
        if args.plot:
            if isinstance(item, SoundItem):
                raise MediaError("--plot draws pictures, and no sound")
            _plot(loader.build_encoder(lazy_model, kernels), item, args.plot, args.media)
    warn_of_unread_stdin()
    _print(facts)
    for name in tensors if args.tensors else ():
        print(f"{name:<72} {checkpoint.get_stored_dtype(name):<6} {list(checkpoint.get_shape(name))}")
    return 0


def _print(facts: Mapping[str, str]) -> None:
    for label, fact in facts.items():
        print(f"{label:<22}{one_line(fact)}")


def _index_facts(folder: Path) -> dict[str, str]:
    from mtmd.embedding.layout_json import layout_from_json
    from mtmd.index.index import Index

    def kind(entry: Any) -> str:
        layout = layout_from_json(entry["layout"])
        if entry["name"] != entry["file"]:
            return "pages"
        if layout.is_sound_alone:
            return "recordings"
        return "videos" if isinstance(layout.main, VideoFrames) else "pictures"

    manifest, kinds = (index := Index(folder)).manifest, Counter(map(kind, index.entries()))
    facts = {
        "model": manifest.model,
        **{name: getattr(manifest, name) for name in ("source", "revision", "lora", "fingerprint")},
        "items": len(index.names),
        **kinds,
        "moments": int(index.catalogue.moments.sum()) or None,
        "pages with words": int(index.text_ids.count_nonzero()) or None,
        "width": index.embedding(0).values.shape[1] if index.names else None,
        **manifest.settings,
        "size": f"{sum(path.stat().st_size for path in folder.iterdir()) / 1e6:,.1f} MB",
    }
    return {label: _shown(fact) for label, fact in facts.items() if fact is not None}


def _plot(encoder: "Encoder", item: "PixelItem", path: str, source: str) -> None:
    from mtmd.cli import plot

    # A tiled picture is shown by its tiles, and a video by its first frames.
    patches = next(run for run in item.patches() if not isinstance(run.layout.main, Overview))
    plot.save_plot(plot.draw(patches, _tokens(encoder, patches), encoder.config), path, reads=[source])


def _tokens(encoder: "Encoder", patches: "Patches") -> "Tensor":
    """A search tower has no tokens, so its patches' last hidden states stand in."""
    from mtmd.encoding.encoder import get_pipeline
    from mtmd.encoding.runner import inference_context
    from mtmd.preprocess.batch import pack_frames

    if not encoder.config.head.pools:
        return encoder.encode(patches).values
    tower = get_pipeline(encoder).runner.model.tower
    batch = pack_frames([patches], encoder.config, encoder.device)
    with inference_context(encoder.device):
        return batch.select_patch_tokens(tower(batch)[0]).cpu()


def _tower_facts(lazy_model: "CheckpointModel", tensors: list[str]) -> dict[str, str]:
    facts = {
        "model": f"{lazy_model.name} ({lazy_model.checkpoint.format})",
        "blocks": str(len(lazy_model.config.tower.modes)),
    }
    facts |= {
        name: _shown(value) for name, value in lazy_model.config.settings().items() if value not in (None, ())
    }
    kinds = Counter(map(lazy_model.checkpoint.get_stored_dtype, tensors))
    facts["parameters"] = f"{lazy_model.parameter_count:,}"
    facts["tensors"] = f"{len(tensors)} ({', '.join(f'{count} {kind}' for kind, count in kinds.items())})"
    return facts | ({"sound": "it has a second tower for that"} if lazy_model.open_audio_encoder else {})


def _kernel_facts(kernels: "Kernels", precision: str) -> dict[str, str]:
    from mtmd.kernels.selection import get_native_skip_reason, select_instruction_set

    facts = {"kernels": f"{kernels.name}, {kernels.precision} on {kernels.device}"}
    if kernels.name == "native" and (instruction_set := select_instruction_set(precision)):
        facts["instruction set"] = instruction_set.name
    if reason := get_native_skip_reason(precision, kernels.device):
        facts["native kernels"] = f"not the default: {reason}"
    return facts


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_shown, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _media_facts(layout: Layout) -> dict[str, str]:
    if layout.is_sound_alone:
        seconds = sum(part.grid.frames * part.seconds for part in layout.sound)
        return {"sound": f"{seconds:g} s", "tokens": str(layout.tokens)}
    facts = {
        "source size": "{} x {}".format(*layout.source_size),
        "resized to": "{} x {}".format(*layout.main.size),
        "grid": "{} x {} x {} (frames x rows x columns of patches)".format(*layout.grid),
    }
    if isinstance(main := layout.main, TileGrid):
        facts["tiles"] = "{} x {} and an overview".format(*main.tiles)
    if isinstance(first := layout.segments[0], Overview):
        facts["overview"] = f"{first.grid.rows} x {first.grid.cols} patches"
    if isinstance(main, VideoFrames):
        facts["frames"] = f"{len(main.timestamps)} of a clip of {main.duration:g} s"
    return facts | {"tokens": str(layout.tokens)}
