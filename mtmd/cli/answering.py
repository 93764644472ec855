"""llama.cpp's flags for a text model and its reply, and printing that reply."""

import argparse
import json
import re
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mtmd
from mtmd.cli.options import load_options, positive, select_flags
from mtmd.cli.running import note
from mtmd.errors import brief
from mtmd.files import exists

if TYPE_CHECKING:
    from mtmd.chat.loading import ChatLoader

_SWITCH = {"on": True, "off": False, "auto": None}
_EXPERTS_REGEX = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"  # llama.cpp's LLM_FFN_EXPS_REGEX
_MAX_LAYER_COUNT = 1024
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _gpu_layers(text: str) -> int:
    return -1 if text in ("auto", "all") else int(text)


def _parse_tensor_overrides(text: str) -> list[tuple[str, str]]:
    overrides = [override.partition("=") for override in text.split(",")]
    if not all(equals for _, equals, _ in overrides):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of REGEX=BUFFER_TYPE, such as exps=CPU")
    return [(pattern, buffer_type) for pattern, _, buffer_type in overrides]


def _parse_cpu_moe_layers(text: str) -> list[tuple[str, str]]:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a non-negative integer")
    return [(rf"blk\.{index}{_EXPERTS_REGEX}", "CPU") for index in range(min(int(text), _MAX_LAYER_COUNT))]


def _parse_tensor_split(text: str) -> list[float]:
    with suppress(ValueError):
        return [float(proportion) for proportion in re.split(r"[,/]+", text)]
    raise argparse.ArgumentTypeError(f"{text!r} is not a list of proportions, such as 3,1")


def _parse_logit_bias(text: str) -> tuple[int, float]:
    if match := re.fullmatch(r"\s*(\d+)\s*([+-].+)", text):
        with suppress(ValueError):
            return int(match[1]), float(match[2])
    raise argparse.ArgumentTypeError(f"{text!r} is not TOKEN_ID+BIAS or TOKEN_ID-BIAS, such as 15043-1")


def add_model_options(
    parser: argparse.ArgumentParser, *, parallel: int | None = None, default: str = "SmolVLM-256M"
) -> None:
    add = (models := parser.add_argument_group("models")).add_argument
    add("-m", "--model", help=f"a text GGUF, a transformers folder or a hub name (default: {default})")
    add(
        "-hf",
        "-hfr",
        "--hf-repo",
        dest="model",
        metavar="ORG/REPO[:QUANT]",
        help="a hub repository, with its mmproj",
    )
    add("-hff", "--hf-file", metavar="FILE", help="the GGUF file in that repository, overriding QUANT")
    add(
        "-mm",
        "--mmproj",
        metavar="FILE",
        help="the vision tower (default: the one that comes with the model)",
    )
    backends = "auto", "native", "transformers", "llama.cpp"
    add(
        "--text-backend",
        choices=backends,
        default="auto",
        help="what runs the text model (default: the fastest)",
    )
    add("-c", "--ctx-size", type=int, default=0, metavar="N", help="context size (default: 0, the model's)")
    add(
        "-ngl", "--gpu-layers", "--n-gpu-layers", type=_gpu_layers, metavar="N", help="llama.cpp's GPU layers"
    )
    add("-fa", "--flash-attn", choices=list(_SWITCH), default="auto", help="llama.cpp's flash attention")
    add(
        "-ctk", "--cache-type-k", metavar="TYPE", help="llama.cpp's key cache: f16 (default), q8_0, q4_0, ..."
    )
    add("-ctv", "--cache-type-v", metavar="TYPE", help="its value cache, likewise")
    add("--no-mmproj-offload", action="store_true", help="keep the tower on the CPU")
    add("--jinja", action="store_true", help="use the model's chat template (always on)")
    either = models.add_mutually_exclusive_group().add_argument
    either("--chat-template", metavar="NAME_OR_TEXT", help="in its place: Jinja, or a name such as chatml")
    either("--chat-template-file", metavar="FILE", help="the same, from a file")
    if parallel:
        together = f"replies made together (default: {parallel})"
        add("-np", "--parallel", type=positive, default=parallel, metavar="N", help=together)
    add("-v", "--verbose", "--log-verbose", action="store_true", help="print the debug log, with llama.cpp's")
    _add_llama_options(parser)


def _add_llama_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("memory and devices, for a GGUF text model").add_argument
    add("-b", "--batch-size", type=positive, metavar="N", help="logical batch size (default: 512)")
    add("-ub", "--ubatch-size", type=positive, metavar="N", help="physical batch size (default: 512)")
    load_modes = "auto", "none", "mmap", "mlock", "mmap+mlock", "dio"
    add("-lm", "--load-mode", choices=load_modes, help="how to read the weights (default: auto)")
    add("--no-mmap", action="store_true", help="read the weights instead of mapping them")
    add("--mlock", action="store_true", help="lock the weights in RAM")
    split_modes = "none", "layer", "row", "tensor"
    add("-sm", "--split-mode", choices=split_modes, help="how to use several GPUs (default: layer)")
    add("-ts", "--tensor-split", type=_parse_tensor_split, metavar="N0,N1,...", help="each GPU's proportion")
    add("-mg", "--main-gpu", type=int, metavar="INDEX", help="the GPU for -sm none (default: 0)")
    # These three share one list, because the first override that matches a tensor applies.
    add(
        "-ot",
        "--override-tensor",
        dest="tensor_overrides",
        type=_parse_tensor_overrides,
        action="extend",
        metavar="REGEX=BUFFER_TYPE,...",
        help="the device of the matching tensors, such as exps=CPU",
    )
    add(
        "-cmoe",
        "--cpu-moe",
        dest="tensor_overrides",
        action="append_const",
        const=(_EXPERTS_REGEX, "CPU"),
        help="keep all expert weights on the CPU",
    )
    add(
        "-ncmoe",
        "--n-cpu-moe",
        dest="tensor_overrides",
        type=_parse_cpu_moe_layers,
        action="extend",
        metavar="N",
        help="keep the expert weights of the first N layers on the CPU",
    )


def resolve_model_flags(args: argparse.Namespace) -> None:
    """Merge -hff into `args.model`, and --no-mmap and --mlock into `args.load_mode`."""
    if "hf_file" not in args:  # the command has no text model
        return
    if args.hf_file is not None:
        if args.model is None or not args.hf_file.endswith(".gguf"):
            args.usage_error("-hff requires -hf ORG/REPO, and the name of a .gguf file in it")
        args.model = re.sub(r":[\w.-]+$", "", args.model) + f"/{args.hf_file}"
    if args.no_mmap or args.mlock:
        if args.load_mode is not None:
            args.usage_error("--load-mode cannot be combined with --no-mmap or --mlock")
        args.load_mode = "none" if not args.mlock else "mlock" if args.no_mmap else "mmap+mlock"


def add_sound_options(parser: argparse.ArgumentParser, *, for_files: bool = True) -> None:
    add = parser.add_argument_group("sound").add_argument
    add(
        "--speech-model",
        metavar="MODEL",
        help="a Whisper, which gives a model that cannot hear the speech as text",
    )
    if for_files:
        add("--no-sound", dest="sound", action="store_false", default=None, help="leave out a video's sound")


def add_reply_options(parser: argparse.ArgumentParser, *, tokens: int = -1, temperature: float = 0.2) -> None:
    add = parser.add_argument_group("reply").add_argument
    for flags, kind, default, metavar, meaning in (
        ("-n --predict --n-predict", int, tokens, "N", "most new tokens; -1 is all"),
        ("--temp", float, temperature, "T", "temperature; 0 is greedy"),
        ("--top-k", int, 40, "K", "0 is off"),
        ("--top-p", float, 0.95, "P", "1 is off"),
        ("--min-p", float, 0.0, "P", "0 is off"),
        ("--presence-penalty", float, 0.0, "X", "0 is off"),
        ("--frequency-penalty", float, 0.0, "X", "0 is off"),
        ("--repeat-penalty", float, 1.0, "X", "1 is off"),
        ("--repeat-last-n", int, 64, "N", "its window; -1 is all"),
        ("-s --seed", int, -1, "N", "-1 is a random one"),
    ):
        about = f"{meaning} (default: {default})"
        add(*flags.split(), type=kind, default=default, metavar=metavar, help=about)
    add(
        "-l",
        "--logit-bias",
        type=_parse_logit_bias,
        action="append",
        metavar="TOKEN_ID(+/-)BIAS",
        help="add to a token's logit, as in 15043+1; 15043-inf bans it",
    )
    add("--thinking", action=argparse.BooleanOptionalAction, help="where the chat template has the switch")


def add_prompt_options(parser: argparse.ArgumentParser, meaning: str, *, required: bool = False) -> None:
    either = parser.add_mutually_exclusive_group(required=required).add_argument
    either("-p", "--prompt", help=meaning)
    either("-f", "--file", type=Path, metavar="FILE", help="the same, from a file")
    parser.add_argument("-sys", "--system-prompt", metavar="TEXT", help="a system message")


def read_prompt(args: argparse.Namespace) -> None:
    """Put the text of -f in place of -p's."""
    if args.file is None:
        return
    args.prompt = _read_text(args.file, "a prompt in UTF-8").strip()
    if not args.prompt or "\0" in args.prompt:
        raise mtmd.PromptError(f"{args.file}: it holds no prompt in UTF-8")


def add_schema_option(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("-j", "--json-schema", metavar="SCHEMA", help="answer in JSON under this schema: its text, or a file")
    add("-jf", "--json-schema-file", type=Path, metavar="FILE", help="the same, from a file")
    add("--grammar", metavar="GBNF", help="constrain the answer with a grammar in llama.cpp's notation")
    add("--grammar-file", type=Path, metavar="FILE", help="the same, from a file")


def chat_loader(args: argparse.Namespace, *, parallel: int) -> "ChatLoader":
    from mtmd.chat.loading import ChatLoader

    return ChatLoader(**loader_options(args, parallel=parallel))


def loader_options(args: argparse.Namespace, *, parallel: int) -> dict[str, Any]:
    if args.chat_template is None and args.chat_template_file is not None:
        args.chat_template = _template_in(Path(args.chat_template_file))
    tensor_overrides: dict[str, str] = {}
    for pattern, buffer_type in args.tensor_overrides or ():
        tensor_overrides.setdefault(pattern, buffer_type)
    return dict(
        tensor_overrides=tensor_overrides or None,
        context=args.ctx_size or None,
        flash_attention=_SWITCH[args.flash_attn],
        mmproj_offload=not args.no_mmproj_offload,
        parallel=parallel,
        speech_model=vars(args).get("speech_model"),
        **select_flags(args, "model", "mmproj", "text_backend", "chat_template"),
        **select_flags(args, "cache_type_k", "cache_type_v", "batch_size", "ubatch_size", "load_mode"),
        **select_flags(args, "gpu_layers", "split_mode", "main_gpu", "tensor_split"),
        **load_options(args),
    )


def _template_in(file: Path) -> Any:
    """Read a Jinja file, or one of transformers' JSON files, which would pass for Jinja too."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        return (json.loads(text)["chat_template"] or "") if re.match(r'\s*{\s*"', text) else text
    except (OSError, ValueError, KeyError, RecursionError) as error:
        cause = "it has no chat_template" if isinstance(error, KeyError) else brief(error)
        raise mtmd.CheckpointError(f"{file}: cannot read it as a chat template in UTF-8: {cause}") from error


def reply_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return `generate`'s arguments, checked. A file is read once, since it may be a pipe."""
    from mtmd.chat.options import ReplyOptions

    if args.grammar is None and args.grammar_file is not None:
        args.grammar = _read_text(args.grammar_file, "UTF-8 text")
    if args.json_schema is None and args.json_schema_file is not None:
        args.json_schema = _parse_schema(args.json_schema_file, str(args.json_schema_file))
    if isinstance(args.json_schema, str):
        args.json_schema = _schema(args.json_schema)
    options = sampling_options(args)
    options |= select_flags(args, "json_schema", "image_min_tokens", "image_max_tokens", "grammar")
    ReplyOptions(**options)
    return options


def _schema(given: str) -> dict[str, Any]:
    if not exists(given) and not given.lstrip().startswith("{"):
        raise mtmd.PromptError(f"--json-schema {given[:200]}: no such file, and not a JSON object")
    return _parse_schema(Path(given), given) if exists(given) else _parse_schema(given, "--json-schema")


def _read_text(path: Path, description: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise mtmd.PromptError(f"{path}: cannot read it as {description}: {brief(error)}") from error


def _parse_schema(source: Path | str, name: str) -> dict[str, Any]:
    try:
        schema = json.loads(source.read_bytes() if isinstance(source, Path) else source)
    except (OSError, ValueError, RecursionError) as error:
        raise mtmd.PromptError(f"{name}: cannot read it as JSON: {brief(error)}") from error
    if not isinstance(schema, dict):
        raise mtmd.PromptError(f"{name}: a schema is a JSON object")
    return schema


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    logit_bias = defaultdict[int, float](float)
    for token, bias in sorted(args.logit_bias or ()):  # sorted, because `mtmd ask` hashes it
        logit_bias[token] += bias
    return {
        "logit_bias": dict(logit_bias) or None,
        "max_new_tokens": None if args.predict < 0 else args.predict,
        "temperature": max(args.temp, 0.0),
        "top_k": max(args.top_k, 0),
        **select_flags(args, "top_p", "min_p", "seed", "thinking"),
        **select_flags(args, "presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"),
    }


def print_answer(stream: "mtmd.Stream", *, quiet: bool) -> None:
    """Write the answer to stdout as it comes, and the reasoning and timings to stderr."""
    started, first = time.perf_counter(), None
    with stream:
        for piece in stream:
            if first is None:
                first = time.perf_counter()
                _show_reasoning(stream.reply, quiet)
            print(_escape_for_terminal(piece), end="", flush=True)
    print(flush=True)
    reply, ended = stream.reply, time.perf_counter()
    if first is None:
        _show_reasoning(reply, quiet)
    if not quiet:
        note(
            f"{reply.prompt_tokens} prompt tokens, answer began after {(first or ended) - started:.2f} s; "
            f"{reply.completion_tokens} new tokens, done after {ended - started:.2f} s"
            + ("; cut off by -n or the context" if reply.finish_reason == "length" else "")
        )


def print_text(text: str) -> None:
    """Write a model's text to stdout, without breaking a progress bar."""
    from tqdm import tqdm

    tqdm.write(_escape_for_terminal(text), end="")
    sys.stdout.flush()


def _escape_for_terminal(text: str) -> str:
    """Spell out control characters. A picture can make a model write escape codes, which steer a terminal."""
    if not sys.stdout.isatty():
        return text
    return _CONTROL_CHARACTER.sub(lambda found: repr(found[0])[1:-1], text.replace("\r", ""))


def _show_reasoning(reply: "mtmd.Reply", quiet: bool) -> None:
    if not quiet:
        for line in reply.reasoning.splitlines():
            note(f"> {line}")
