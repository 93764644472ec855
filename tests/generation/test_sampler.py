"""The batched sampler and its logits processors, against transformers' own."""

from collections import Counter

import pytest
import torch
import transformers

from mtmd.generation.logits_processors import CHAT_PROCESSORS
from mtmd.generation.sampler import Sampler
from mtmd.generation.sequence import SamplingParams, Sequence

LOGITS = torch.tensor([2.0, -1.0, 0.5, 1.0, 1.5])


def create_sequence(generated_ids=(), **params):
    sequence = Sequence(tokens=[3], params=SamplingParams(**params), max_new_tokens=10**6)
    sequence.tokens += generated_ids
    return sequence


def sample_tokens(logits, sequences):
    Sampler(CHAT_PROCESSORS).append_tokens(logits.repeat(len(sequences), 1), sequences)
    return [sequence.tokens[-1] for sequence in sequences]


def test_each_sequence_gets_its_own_penalties():
    generated_ids = [4, 0, 1, 1, 2]
    sequences = [
        create_sequence(generated_ids, repeat_penalty=1.5, repeat_last_n=-1),
        create_sequence(generated_ids),
        create_sequence(generated_ids, repeat_penalty=1.5, repeat_last_n=2),
        create_sequence(generated_ids, presence_penalty=1, frequency_penalty=0.25),
    ]
    logits = LOGITS.repeat(4, 1)
    for process_logits in CHAT_PROCESSORS:
        process_logits(logits, sequences)
    reference = transformers.RepetitionPenaltyLogitsProcessor(1.5)
    assert logits[0].equal(reference(torch.tensor([generated_ids]), LOGITS[None].clone())[0])
    assert logits[1].equal(LOGITS)
    assert logits[2].equal(reference(torch.tensor([generated_ids[-2:]]), LOGITS[None].clone())[0])
    assert logits[3].tolist() == [0.75, -2.5, -0.75, 1.0, 0.25]


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({}, []),
        (
            {"top_k": 3, "top_p": 0.75},
            [transformers.TopKLogitsWarper(3), transformers.TopPLogitsWarper(0.75)],
        ),
        ({"top_p": 0.8}, [transformers.TopPLogitsWarper(0.8)]),
        ({"top_p": 0}, [transformers.TopKLogitsWarper(1)]),
        ({"min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
    ],
)
def test_tokens_follow_the_truncated_and_tempered_distribution(params, warpers):
    expected = (transformers.LogitsProcessorList(warpers)(None, LOGITS[None])[0] / 2).softmax(0)
    sequences = [create_sequence(temperature=2, seed=seed, **params) for seed in range(4000)]
    counts = Counter(sample_tokens(LOGITS, sequences))
    assert sorted(counts) == expected.nonzero().flatten().tolist()
    assert [counts[token] / 4000 for token in range(5)] == pytest.approx(expected.tolist(), abs=0.03)


def test_token_does_not_depend_on_the_batch():
    logits = torch.randn(500, generator=torch.manual_seed(0))
    settings = [{}, {"top_k": 7}, {"top_p": 0.9}, {"min_p": 0.2}, {"temperature": 0}] * 8

    def create_sequences():
        return [
            create_sequence(**{"temperature": 1, "seed": n} | params) for n, params in enumerate(settings)
        ]

    alone = [sample_tokens(logits, [sequence])[0] for sequence in create_sequences()]
    assert sample_tokens(logits, create_sequences()) == alone


def test_nan_or_a_ban_of_every_token_fails_only_its_own_sequence():
    banned = create_sequence(logit_bias=dict.fromkeys(range(5), -torch.inf), temperature=1)
    damaged, healthy = create_sequence(), create_sequence()
    Sampler(CHAT_PROCESSORS).append_tokens(
        torch.stack([LOGITS, LOGITS * torch.nan, LOGITS]), [banned, damaged, healthy]
    )
    assert "bans every token" in str(banned.error)
    assert "NaN" in str(damaged.error)
    assert healthy.generated_ids == [0]
