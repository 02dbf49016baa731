"""Align language models on DeepSpeed, with the same result on every layout."""

from alignlib.config.compose.request import compose
from alignlib.core.errors import RunError, UserError
from alignlib.core.registry import register
from alignlib.launch.run import Run
from alignlib.losses.preference import PreferenceLoss
from alignlib.rewards.base import Reward
from alignlib.trainers.base import OnPolicyTrainer, Trainer

__all__ = [
    "OnPolicyTrainer",
    "PreferenceLoss",
    "Reward",
    "Run",
    "RunError",
    "Trainer",
    "UserError",
    "compose",
    "register",
]
