"""Builds the same tokenizer as transformers' `AutoTokenizer`, using only the `tokenizers` package.

tokenizer.json is not sufficient: three classes replace its pipeline, and other files add tokens.
"""

import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from mtmd.checkpoint.formats.repository import Repository
from mtmd.checkpoint.formats.safetensors_reader import read_json
from mtmd.errors import CheckpointError

MISTRAL_TYPES = "mistral", "ministral", "ministral3"

_GENERIC_CLASS = "TokenizersBackend"
_FORCED_CLASSES = {"qwen2": "Qwen2Tokenizer"} | dict.fromkeys(
    (*MISTRAL_TYPES, "mistral3", "granite", "smolvlm", "llava", "llava_next", "paddleocr_vl"), _GENERIC_CLASS
)
"""The tokenizer class for each model type that ignores the class declared in the files."""
_DEFAULT_CLASSES = dict.fromkeys(("llama", "smollm3", "idefics3"), _GENERIC_CLASS) | dict.fromkeys(
    ("qwen3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "internvl", "lighton_ocr", "dots_ocr"), "Qwen2Tokenizer"
)
_DEFAULT_TOKENS: dict[str, dict[str, str]] = {
    _GENERIC_CLASS: {},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_STANDARD_NAMES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"
_BEFORE_VERSION_5 = re.compile(r"[0-4]\.|5\.0\.0\.?(dev|rc)")
_QWEN_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MISTRAL_SPLIT_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer(
    repository: Repository, config: dict[str, Any], settings: dict[str, Any]
) -> tuple[Tokenizer, dict[str, str]]:
    """Return the tokenizer and its named tokens, such as `bos_token`. `settings` is tokenizer_config.json."""
    if "tokenizer.json" not in repository.files:
        raise CheckpointError("there is no tokenizer.json")
    text = repository.fetch("tokenizer.json").read_text(encoding="utf-8")
    class_name = _resolve_class_name(config, settings, is_byte_level='"ByteLevel"' in text)
    stored = Tokenizer.from_str(text)
    if "added_tokens_decoder" in settings:
        added = {int(index): _parse_token(token) for index, token in settings["added_tokens_decoder"].items()}
    else:
        added = stored.get_added_tokens_decoder()
        settings = _add_legacy_files(repository, settings, stored)
    padding = {"pad_token": stored.padding["pad_token"]} if stored.padding else {}
    named, extra = _read_special_tokens(padding | _DEFAULT_TOKENS[class_name] | settings)
    tokenizer = stored if class_name == _GENERIC_CLASS else _rebuild_pipeline(stored, class_name, settings)
    _add_tokens(tokenizer, [added[index] for index in sorted(added)], list(named.values()), extra)
    if class_name == "Qwen2Tokenizer":
        tokenizer.add_tokens([AddedToken(str(token), special=True) for token in (*named.values(), *extra)])
    if tokenizer.get_vocab_size() <= len(tokenizer.get_added_tokens_decoder()):
        raise CheckpointError("tokenizer.json has no vocabulary")
    if _needs_mistral_regex_fix(config, tokenizer):
        _fix_mistral_regex(tokenizer)
    return tokenizer, {name: token.content for name, token in named.items()}


def _resolve_class_name(config: dict[str, Any], settings: dict[str, Any], *, is_byte_level: bool) -> str:
    """Return the name of the class that transformers would choose."""
    model_type = config.get("model_type")
    if model_type not in _FORCED_CLASSES | _DEFAULT_CLASSES or "auto_map" in settings:
        raise CheckpointError(f"the tokenizer of model type {model_type!r:.60} requires transformers")
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    class_name = str(_FORCED_CLASSES.get(model_type) or declared or _DEFAULT_CLASSES[model_type])
    class_name = class_name.removesuffix("Fast")
    if class_name == "PreTrainedTokenizer" or (class_name == "LlamaTokenizer" and is_byte_level):
        return _GENERIC_CLASS
    if class_name not in _DEFAULT_TOKENS:
        raise CheckpointError(f"the tokenizer class {class_name!r:.60} requires transformers")
    return class_name


def _rebuild_pipeline(stored: Tokenizer, class_name: str, settings: dict[str, Any]) -> Tokenizer:
    """Rebuild `stored` as `class_name` does, keeping only the vocabulary, merges and post-processor."""
    model, prefix_space = stored.model, settings.get("add_prefix_space")
    is_llama = class_name == "LlamaTokenizer"
    if not isinstance(model, models.BPE) or model.continuing_subword_prefix or model.end_of_word_suffix:
        raise CheckpointError(f"tokenizer.json lacks the plain BPE model that {class_name} requires")
    model.dropout, model.unk_token, model.ignore_merges = None, None, False
    model.fuse_unk = model.byte_fallback = is_llama
    tokenizer = Tokenizer(model)
    tokenizer.post_processor, tokenizer.decoder = stored.post_processor, decoders.ByteLevel()
    if is_llama:
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
        tokenizer.decoder = decoders.Sequence(steps + ([] if scheme == "never" else [decoders.Strip(" ", 1)]))
    elif class_name == "Qwen2Tokenizer":
        split = pre_tokenizers.Split(Regex(_QWEN_SPLIT_PATTERN), "isolated")
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False)
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    return tokenizer


def _add_legacy_files(repository: Repository, settings: dict[str, Any], stored: Tokenizer) -> dict[str, Any]:
    """Merge in the legacy token files, which apply only if `settings` has no `added_tokens_decoder`."""
    legacy = read_json(repository, "special_tokens_map.json", required=False)
    added = read_json(repository, "added_tokens.json", required=False)
    if "extra_special_tokens" in legacy or added.keys() - set(_list_added_tokens(stored)):
        raise CheckpointError("merging the added tokens of the legacy token files requires transformers")
    if isinstance(settings.get("extra_special_tokens") or settings.get("additional_special_tokens"), list):
        legacy.pop("additional_special_tokens", None)
    return settings | legacy


def _read_special_tokens(settings: dict[str, Any]) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Return the named special tokens and the extra ones."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = {name: settings[name] for name in _STANDARD_NAMES if settings.get(name) is not None}
    for name, token in settings.items():
        if name.endswith("_token") and isinstance(token, str | dict):
            named[name] = token
    if isinstance(extra, dict):
        named, extra = named | extra, settings.get("additional_special_tokens") or []
    return {name: _parse_token(token) for name, token in named.items()}, list(map(_parse_token, extra))


def _parse_token(value: str | dict[str, Any]) -> AddedToken:
    if isinstance(value, str):
        return AddedToken(value, special=True)
    return AddedToken(**{key: field for key, field in value.items() if key != "__type"})


def _list_added_tokens(tokenizer: Tokenizer) -> list[str]:
    return [token.content for token in tokenizer.get_added_tokens_decoder().values()]


def _add_tokens(
    tokenizer: Tokenizer, added: list[AddedToken], named: list[AddedToken], extra: list[AddedToken]
) -> None:
    present = set(map(repr, tokenizer.get_added_tokens_decoder().values()))
    new = [token for token in added if repr(token) not in present]
    known, names = {*_list_added_tokens(tokenizer), *map(str, new)}, set(map(str, named))
    new += [token for token in (*named, *extra) if token.content not in known]
    for token in new:
        if token.content in names:
            token.special = True
    tokenizer.add_tokens(new)


def _needs_mistral_regex_fix(config: dict[str, Any], tokenizer: Tokenizer) -> bool:
    """Before version 5, transformers saved Mistral's large tokenizer with a regex that splits differently."""
    text_type = (config.get("text_config") or {}).get("model_type", "mistral")
    return (
        config["model_type"] in ("mistral", "mistral3", "ministral")
        and text_type in MISTRAL_TYPES
        and _BEFORE_VERSION_5.match(config.get("transformers_version") or "4.") is not None
        and tokenizer.get_vocab_size() > 100_000
        and tokenizer.pre_tokenizer is not None
    )


def _fix_mistral_regex(tokenizer: Tokenizer) -> None:
    if not isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence):
        raise CheckpointError("fixing the regex of this Mistral pre-tokenizer requires transformers")
    tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_MISTRAL_SPLIT_PATTERN), "isolated")
