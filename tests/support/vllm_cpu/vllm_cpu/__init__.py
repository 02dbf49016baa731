"""A platform plugin with which vLLM's GPU wheel runs on a CPU, for `make test-vllm`.

Plain torch takes the place of ten compiled kernels. The server, scheduler, prefix cache, models, LoRA and weight
loading stay vLLM's own. It patches private names, so requirements.txt pins the version. It serves dense decoders only,
with no speculation, logit bias, `min_tokens`, soft cap, ALiBi or sinks.
"""


def register():
    return "vllm_cpu.platform.Platform"
