"""Pipeline parallelism, on `torch.distributed.pipelining`. docs/layouts.md says why not on DeepSpeed's."""
