"""Align language models on DeepSpeed, with the same result on every layout.

These names are the public API: all that a program needs to start a run, and all that a plugin builds on.
Importing them does not import torch, so that a mistake in a config is reported at once.
"""

from alignlib.buffers.base import Buffer
from alignlib.config.compose.request import compose
from alignlib.core.batch import Batch, Record, Row
from alignlib.core.bounds import (
    BelowHalf,
    BelowOne,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    PositiveFraction,
    Real,
    Several,
)
from alignlib.core.episode import Episode
from alignlib.core.errors import Problem, RunError, UserError
from alignlib.core.registry import register
from alignlib.core.streams import stream
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.engines.schedules import Schedule
from alignlib.environments.base import BrokenEnvironment, Environment, Observation
from alignlib.evaluation.evaluation import Evaluation, Metric
from alignlib.launch.run import Run
from alignlib.losses.advantages import (
    by_group,
    discounted_returns,
    gae,
    group_relative,
    leave_one_out,
    ranked_by_group,
    tied,
    whiten,
)
from alignlib.losses.base import Logits, Loss, Outputs, check_interface
from alignlib.losses.correction import corrected
from alignlib.losses.distillation import Distillation
from alignlib.losses.divergences import Divergence, ForwardKL, ReverseKL, mixture
from alignlib.losses.group import GroupLoss, GRPOLoss, LeaveOneOutLoss
from alignlib.losses.kl import exact_kl
from alignlib.losses.kto import UnpairedLoss
from alignlib.losses.language import cross_entropy, perplexity
from alignlib.losses.ppo import PolicyLoss, clipped_policy_loss, clipped_value_loss
from alignlib.losses.preference import PreferenceLoss, Side
from alignlib.losses.ranking import RankingLoss
from alignlib.rewards.base import Reward, RewardContext, SharedOutReward
from alignlib.trainers.base import Distiller, OfflineTrainer, OnPolicyTrainer, Trainer, TrainerContext

__all__ = [
    "Batch",
    "BelowHalf",
    "BelowOne",
    "BrokenEnvironment",
    "Buffer",
    "Count",
    "Distillation",
    "Distiller",
    "Divergence",
    "Environment",
    "Episode",
    "Evaluation",
    "ForwardKL",
    "Fraction",
    "GRPOLoss",
    "GroupLoss",
    "LeaveOneOutLoss",
    "Logits",
    "Loss",
    "Metric",
    "Natural",
    "NonNegative",
    "Observation",
    "OfflineTrainer",
    "OnPolicyTrainer",
    "OptimizerSettings",
    "Outputs",
    "PolicyLoss",
    "Positive",
    "PositiveFraction",
    "PreferenceLoss",
    "Problem",
    "RankingLoss",
    "Real",
    "Record",
    "ReverseKL",
    "Reward",
    "RewardContext",
    "Row",
    "Run",
    "RunError",
    "Schedule",
    "Several",
    "SharedOutReward",
    "Side",
    "Trainer",
    "TrainerContext",
    "UnpairedLoss",
    "UserError",
    "by_group",
    "check_interface",
    "clipped_policy_loss",
    "clipped_value_loss",
    "compose",
    "corrected",
    "cross_entropy",
    "discounted_returns",
    "exact_kl",
    "gae",
    "group_relative",
    "leave_one_out",
    "mixture",
    "perplexity",
    "ranked_by_group",
    "register",
    "stream",
    "tied",
    "whiten",
]
