"""The logits processors of a chat, in the order in which they apply."""

from collections import Counter

from torch import Tensor

from mtmd.generation.sequence import UNSET, Sequence
from mtmd.generation.structured.constraint import apply_grammar_masks

_Adjustment = tuple[int, int, float]
"""A row, a token ID and a value."""


def apply_logit_bias(logits: Tensor, sequences: list[Sequence]) -> None:
    _add_to_logits(
        logits,
        [
            (row, int(token_id), float(bias))
            for row, sequence in enumerate(sequences)
            for token_id, bias in (sequence.params.logit_bias or {}).items()
            if token_id < logits.shape[1]
        ],
    )


def apply_repeat_penalty(logits: Tensor, sequences: list[Sequence]) -> None:
    """No penalty counts the prompt's tokens, so that a reply can quote it."""
    adjustments: list[_Adjustment] = []
    for row, sequence in enumerate(sequences):
        penalty, window = sequence.params.repeat_penalty, sequence.params.repeat_last_n
        if penalty != 1 and window != 0:
            recent_ids = sequence.generated_ids[0 if window in (None, UNSET) else -window :]
            adjustments += ((row, token_id, float(penalty)) for token_id in set(recent_ids))
    if adjustments:
        rows, token_ids, penalties = zip(*adjustments, strict=True)
        selected, factors = logits[rows, token_ids], logits.new_tensor(penalties)
        logits[rows, token_ids] = (selected * factors).where(selected < 0, selected / factors)


def apply_frequency_penalties(logits: Tensor, sequences: list[Sequence]) -> None:
    adjustments: list[_Adjustment] = []
    for row, sequence in enumerate(sequences):
        presence, frequency = (
            float(sequence.params.presence_penalty),
            float(sequence.params.frequency_penalty),
        )
        if presence or frequency:
            counts = Counter(sequence.generated_ids).items()
            adjustments += ((row, token_id, -presence - frequency * count) for token_id, count in counts)
    _add_to_logits(logits, adjustments)


def _add_to_logits(logits: Tensor, adjustments: list[_Adjustment]) -> None:
    if adjustments:
        rows, token_ids, values = zip(*adjustments, strict=True)
        logits[rows, token_ids] += logits.new_tensor(values)


CHAT_PROCESSORS = apply_logit_bias, apply_repeat_penalty, apply_frequency_penalties, apply_grammar_masks
