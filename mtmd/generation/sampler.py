"""Chooses the next token of every sequence in a batch, on the logits' device and for every back end."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count

import torch
from torch import Tensor

from mtmd.errors import CheckpointError, PromptError
from mtmd.generation.sequence import Sequence, TokenLogprobs

LogitsProcessor = Callable[[Tensor, list[Sequence]], None]
"""Modifies [sequences, vocabulary] logits in place. It reports a sequence's failure in its `error`."""

_MIN_LOGPROB = -9999  # JSON has no infinity


class Sampler:
    """Applies the logits processors, and then top-k, top-p, min-p and the temperature, as llama.cpp does.

    A sequence's token depends on its own logits and random numbers alone, and never on its batch.
    """

    def __init__(self, processors: Iterable[LogitsProcessor]) -> None:
        self._processors = list(processors)

    def append_tokens(self, logits: Tensor, sequences: list[Sequence]) -> None:
        """Append a token to each sequence, or set its `error`. `logits` is overwritten."""
        for sequence, maximum in zip(sequences, _find_maxima(logits)[0], strict=True):
            if not math.isfinite(maximum):
                sequence.error = CheckpointError(
                    "the text model gives NaN or infinity; its file may be damaged"
                )
        rows = [row for row, sequence in enumerate(sequences) if sequence.params.logprobs is not None]
        logprobs = (
            dict(zip(rows, logits[rows].log_softmax(1).clamp(min=_MIN_LOGPROB), strict=True)) if rows else {}
        )
        for process_logits in self._processors:
            process_logits(logits, sequences)
        rows = [row for row, sequence in enumerate(sequences) if not sequence.error]
        attempts = count()
        while rows:
            token_ids = _sample_tokens(
                select_rows(logits, rows), [sequences[row] for row in rows], next(attempts)
            )
            rows = [
                row
                for row, token_id in zip(rows, token_ids, strict=True)
                if not _try_token(sequences[row], token_id, logits[row], logprobs.get(row))
            ]


def select_rows(tensor: Tensor, rows: list[int]) -> Tensor:
    """`rows` is ascending. Adjacent rows are a view, since a copy would wake torch's thread pool."""
    return tensor[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] < len(rows) else tensor[rows]


def _try_token(sequence: Sequence, token_id: int | None, logits: Tensor, logprobs: Tensor | None) -> bool:
    """Append a token or set an error, or else mask a token that the constraint rejects and return False."""
    try:
        if token_id is None:
            raise PromptError("logit_bias, the grammar or the JSON schema bans every token")
        if sequence.constraint and not sequence.constraint.accept_token(token_id, logits):
            logits[token_id] = -torch.inf
            return False
    except PromptError as error:
        sequence.error = error
        return True
    if logprobs is not None:
        token_ids = [token_id, *logprobs.topk(sequence.params.logprobs or 0).indices.tolist()]
        sequence.logprobs[sequence.generated_count :] = [
            TokenLogprobs(token_ids, logprobs[token_ids].tolist())
        ]
    sequence.tokens.append(token_id)
    return True


def _find_maxima(logits: Tensor) -> tuple[list[float], list[int]]:
    """Return each row's maximum and its index. On a CPU, NumPy's is vectorised and single-threaded."""
    if not logits.is_cpu:
        maxima, indexes = logits.max(1)
        return maxima.tolist(), indexes.tolist()
    columns = (array := logits.numpy()).argmax(1)
    return array[range(len(array)), columns].tolist(), columns.tolist()


def _sample_tokens(logits: Tensor, sequences: list[Sequence], attempt: int) -> list[int | None]:
    """Return each row's token, or None if all its logits are masked."""
    maxima, best_ids = _find_maxima(logits)
    token_ids = [
        token if maximum > -math.inf else None for token, maximum in zip(best_ids, maxima, strict=True)
    ]
    rows_by_top_k = defaultdict[int, list[int]](list)
    for row, params in enumerate(sequence.params for sequence in sequences):
        if params.temperature and token_ids[row] is not None:
            needs_sort = params.top_p is not None and params.top_p < 1
            top_k = min(max(0, int(params.top_k or 0)), logits.shape[1]) or needs_sort * logits.shape[1]
            rows_by_top_k[top_k].append(row)
    for top_k, rows in rows_by_top_k.items():
        drawn = _draw_tokens(select_rows(logits, rows), [sequences[row] for row in rows], top_k, attempt)
        for row, token_id in zip(rows, drawn, strict=True):
            token_ids[row] = token_id
    return token_ids


def _draw_tokens(logits: Tensor, sequences: list[Sequence], top_k: int, attempt: int) -> list[int]:
    """Sample by inverting each row's cumulative distribution. With a `top_k` of 0, nothing is sorted."""
    dtype = torch.float32 if logits.is_mps else torch.float64
    settings = [
        (
            s.params.temperature,
            s.params.top_p if s.params.top_p is not None and s.params.top_p < 1 else 2,
            math.log(s.params.min_p) if s.params.min_p else -math.inf,
            s.draw_uniform(attempt),
        )
        for s in sequences
    ]
    table = torch.tensor([list(map(float, row)) for row in settings], dtype=dtype, device=logits.device)
    temperature, top_p, log_min_p, uniform = table.split(1, dim=1)
    values, token_ids = logits.topk(top_k) if top_k else (logits, None)
    values = values.to(dtype) - values.amax(1, keepdim=True)
    is_kept = values >= log_min_p
    if top_k:
        mass = values.exp().cumsum(1)
        is_kept[:, 1:] &= mass[:, :-1] < top_p * mass[:, -1:]
    cdf = ((values / temperature).exp() * is_kept).cumsum(1)
    indexes = (cdf < (1 - uniform) * cdf[:, -1:]).sum(1, keepdim=True)
    return list((indexes if token_ids is None else token_ids.gather(1, indexes)).flatten().tolist())
