"""Whether a model can be split by its tokens, its blocks or its experts. Tensor parallelism has a file of its own."""

from alignlib.models.experts import expert_weights
from alignlib.models.probing import why_no_pipeline
from alignlib.models.source import ModelSource

WITH_AUTO_EP = ("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe_text", "deepseek_v2", "deepseek_v3")


def objection(source: ModelSource, key: str, ways: int) -> str | None:
    """Why the model cannot be split as `parallel.KEY` says, as the end of a sentence, or None if it can."""
    text = source.config.get_text_config()
    if key == "expert_parallel":
        if source.config.model_type not in WITH_AUTO_EP:
            return f"DeepSpeed splits the experts only of {', '.join(WITH_AUTO_EP)}"
        if source.settings.adapter or getattr(source.settings, "uses_lora", False):
            return "it has LoRA"
        experts = source.weight_shapes[expert_weights(source.skeleton)[0]][0]
        return f"its {experts} experts do not divide by {ways}" if experts % ways else None
    if not source.architecture.packs:
        return "its rows cannot be packed"
    if key == "sequence_parallel":
        heads = getattr(text, "num_attention_heads", ways)
        return f"its {heads} heads do not divide by {ways}" if heads % ways else None
    if source.settings.quantization != "none" or getattr(source.config, "quantization_config", None):
        return "it is quantised"
    if source.depth < ways:
        return f"it has only {source.depth} blocks"
    return why_no_pipeline(source.config, source.architecture)
