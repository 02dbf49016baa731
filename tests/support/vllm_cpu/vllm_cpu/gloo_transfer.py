"""gloo in the place of NCCL, beneath vLLM's own transfer engine. The "unique id" is the path of a file store."""

import torch
from vllm.distributed.weight_transfer import nccl_common


class Communicator:
    def __init__(self, unique_id, rank, size, _device):
        store = torch.distributed.FileStore(unique_id.decode().strip(), size)
        self.group = torch.distributed.ProcessGroupGloo(store, rank, size)
        self.group.allreduce([torch.zeros(1)]).wait()  # as `PyNcclCommunicator` does

    def broadcast(self, tensor, src, stream):
        self.group.broadcast(tensor, src).wait()

    def destroy(self):
        self.group = None


def install():
    nccl_common.uid_init_process_group = Communicator
    torch.accelerator.current_device_index = torch.cuda.current_stream = lambda: None
