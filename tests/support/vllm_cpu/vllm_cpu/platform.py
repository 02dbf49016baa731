from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # selects the model runner that needs no Triton

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = "vllm_cpu.worker.Worker"
        config.compilation_config.custom_ops = ["none"]
        backend = config.parallel_config.distributed_executor_backend
        super().check_and_update_config(config)
        config.parallel_config.distributed_executor_backend = backend  # one process fewer
