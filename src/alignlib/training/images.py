"""What a run's plan settles about rows with images."""

from dataclasses import replace

from alignlib.config.config import Config
from alignlib.core.errors import Problem, UserError
from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.loading import Data
from alignlib.data.settings import DataSettings
from alignlib.models.source import ModelSource
from alignlib.training.roles import RolePlan


def for_images(builder: ExampleBuilder, policy: ModelSource, settings: DataSettings) -> ExampleBuilder:
    """The builder, told how the policy cuts images into tokens, if it takes any."""
    if not policy.takes_images:
        if settings.image_kwargs:
            raise Problem("data.image_kwargs", f"data.image_kwargs: {policy.path} takes no images. Remove it.")
        return builder
    files = "".join(file.read_text("utf-8") for file in sorted(policy.folder.glob("*processor_config.json")))
    image_settings = files + ascii(sorted(settings.image_kwargs.items()))
    return replace(builder, image_token=getattr(policy.config, "image_token_id", -1), image_settings=image_settings)


def check_images(config: Config, data: Data, roles: RolePlan, uses_vllm: bool, plays_episodes: bool) -> None:
    """Refuses images that a part of the run could not take, and a tower that is to learn from none."""
    if not data.has_images:
        policy = roles.policy.trained
        if policy and policy.train_vision and not config.data.streaming:
            message = "model.train_vision needs rows with images, and none has any. Remove it."
            raise Problem("model.train_vision", message)
        return
    if config.parallel.split in ("pipeline", "sequence_parallel"):
        raise UserError(f"parallel.{config.parallel.split} cannot split rows with images. Use parallel=zero3.")
    if uses_vllm or plays_episodes:
        key, value = ("generator", "local") if uses_vllm else ("environment", "none")
        raise UserError(
            f"Rows with images cannot go through this {key}. Use {key}={value}, or data.columns.images=false."
        )
    for spec in roles.specs:
        _ = spec.source.sight  # which refuses a model that cannot see
    if config.teacher and config.teacher.is_served:
        raise UserError("A served teacher cannot be shown images. Load it with teacher.path alone.")
