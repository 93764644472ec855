"""The native back end: mtmd's own causal language model over the paged KV cache."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from mtmd.checkpoint.formats.repository import Repository
from mtmd.checkpoint.formats.safetensors_reader import SafetensorsCheckpoint, read_json
from mtmd.devices import choose_device
from mtmd.encoding.runner import inference_context
from mtmd.errors import CheckpointError
from mtmd.generation.backends.background import BackgroundLoader
from mtmd.generation.backends.interface import BackendOptions, BatchItem, TextBackend, get_output_indexes
from mtmd.generation.backends.model_metadata import count_deepstack_layers
from mtmd.generation.kv_cache import PAGE_SIZE, PagedKVCache
from mtmd.generation.tokenizer import load_tokenizer
from mtmd.generation.tokens import InputChunk
from mtmd.kernels.selection import select_instruction_set
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.models.text.config import DecoderConfig
from mtmd.models.text.weights import DecoderWeights

_CPU = torch.device("cpu")


class NativeCheckpoint:
    """A checkpoint that the native back end can run, as its small files prove before any download."""

    def __init__(self, repository: Repository, options: BackendOptions) -> None:
        if choose_device(options.device).type != "cpu":
            raise CheckpointError("it runs on a CPU only")
        self.repository, self.options = repository, options
        self.config = DecoderConfig.read(read_json(repository, "config.json"))
        # Where the CPU has both, int16 multiplies as fast as bfloat16, and its logits are more accurate.
        int16_set = select_instruction_set("int16") if options.precision in ("auto", "int8") else None
        self.instruction_set = int16_set or select_instruction_set(options.precision)
        if self.instruction_set:
            from mtmd.models.text.fused_causal_lm import validate_kernel_limits

            validate_kernel_limits(self.config.block)
        self.tokenizer = load_tokenizer(repository)


class NativeBackend(TextBackend):
    """Runs on the C kernels, or where they lack its precision, in plain PyTorch in float32."""

    name = "native"
    max_batch_tokens = 192  # their activations stay in the CPU's cache, and Ctrl-C is handled between steps
    cache: PagedKVCache

    def __init__(self, checkpoint: NativeCheckpoint) -> None:
        self._config, self._options = config, options = checkpoint.config, checkpoint.options
        self.tokenizer, self.slot_count = checkpoint.tokenizer, options.parallel
        self.mrope_axes = 3 * config.has_mrope
        settings = SafetensorsCheckpoint(checkpoint.repository).settings
        self.width = config.block.width * (1 + count_deepstack_layers(settings))
        self.context = options.context or config.context
        weights = DecoderWeights(checkpoint.repository, config)
        self._embedding_table, self._model, self._fused_model = weights.table, weights.skeleton, None
        if checkpoint.instruction_set:
            from mtmd.models.text.fused_causal_lm import FusedDecoder

            fused = FusedDecoder(weights, checkpoint.instruction_set.name, int8=options.precision == "int8")
            self._fused_model, self.is_batch_invariant = fused, True
            self._loading = BackgroundLoader(fused.get_loading_steps())
            self.cache = PagedKVCache(self.slot_count, self.context, (fused.page_bytes,), torch.uint8, _CPU)
        else:
            self._model.load_state_dict({n: weights.read(n).float() for n in weights.shapes}, assign=True)
            self._loading = BackgroundLoader([])
            page_shape = config.num_layers, PAGE_SIZE, 2, config.block.kv_heads, config.block.head_size
            self.cache = PagedKVCache(self.slot_count, self.context, page_shape, torch.float32, _CPU)

    def forward(self, batch: list[BatchItem]) -> Tensor:
        self._loading.finish("loading the text model", self._options.progress)
        embeddings = torch.cat([self._embed_chunk(chunk) for item in batch for chunk in item.inputs])
        parts = rearrange(embeddings, "n (part d) -> part n d", d=self._config.block.width).contiguous()
        x, deepstack = parts[0] * self._config.multipliers.embedding, parts[1:]
        rotary = self._config.rope([position for item in batch for position in item.positions])
        spans = [self.cache.allocate_span(item.slot, item.start, len(item.positions)) for item in batch]
        if self._fused_model:
            return self._fused_model(x, deepstack, rotary, self.cache.pages, spans, get_output_indexes(batch))
        metadata = AttentionMetadata.full([span.length for span in spans], _CPU, is_causal=True)
        caches = self.cache.build_layer_updates(spans)
        with inference_context(_CPU):
            logits: Tensor = self._model(x, deepstack, rotary, metadata, caches, get_output_indexes(batch))
        return logits

    def _embed_chunk(self, chunk: InputChunk) -> Tensor:
        """A text token has no DeepStack features, so they are zeros."""
        embeddings = chunk.detach() if isinstance(chunk, Tensor) else self._embedding_table[chunk]
        return functional.pad(embeddings.to(_CPU, torch.float32), (0, self.width - embeddings.shape[1]))
