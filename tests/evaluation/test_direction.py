"""Which way a metric improves, for the names that the trainers and the evaluation log."""

import pytest

from alignlib.evaluation.direction import best_is, known_direction

LOWEST = """
    loss policy_loss value_loss pretrain_loss validation_loss perplexity cross_entropy chosen_nll divergence
    kl approx_kl forward_kl reverse_kl single_step_kl teacher_kl teacher_kl_per_response reference_kl
    reference_kl_per_response exposure_bias log_prob_gap sampler_gap rejected_reward bad_reward empty_rate repeat_rate
    tied_groups unscored unscored/accuracy skipped_updates overflows critic_overflows staleness
    seconds seconds/scoring timed_out timed_out/accuracy peak_memory_gb
"""
HIGHEST = """
    reward reward_smoothed mean_reward chosen_reward good_reward reward/number reward/no_bias accuracy
    preference_accuracy margin rouge_l exact_match distinct_1 distinct_4 stop_rate tokens_per_second
"""
NEITHER = """
    reward_std mean_reward_std rouge_l_std exact_match_std response_length_std teacher_kl_sem reference_kl_sem
    rouge_l_unreadable kl_coef loss_scale critic_loss_scale lr critic_lr grad_norm length response_length entropy ratio
    clip_fraction importance_weight student_weight alpha threshold sampled replayed resampled_groups trained_groups
    tokens
"""


@pytest.mark.parametrize("prefix", ["", "eval/"])
@pytest.mark.parametrize(
    ("names", "known", "best"),
    [(LOWEST, "lowest", "lowest"), (HIGHEST, "highest", "highest"), (NEITHER, None, "highest")],
    ids=["lowest", "highest", "neither"],
)
def test_each_logged_metric_has_its_direction(prefix, names, known, best):
    found = {name: (known_direction(prefix + name), best_is(prefix + name)) for name in names.split()}
    assert found == dict.fromkeys(names.split(), (known, best))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("reward_loss", "lowest"),
        ("reward_per_kl", "highest"),
        ("mean_per_token_loss", "lowest"),
        ("kl_per_response_std", None),
        ("eval/task/valLoss", "lowest"),
        ("KL", "lowest"),
        ("glossary_terms", None),
        ("unbiased", None),
        ("", None),
    ],
)
def test_a_plugins_metric_is_judged_by_whole_words(name, expected):
    assert known_direction(name) == expected
