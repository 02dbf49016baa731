"""vLLM's compiled CPU kernels, in plain torch. `index` has each request's slot, and `starts` its first token."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops

KERNELS = []


def install():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.gelu_new = None  # GPT-2's layers look it up, and then use plain torch
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    for function in KERNELS:
        setattr(_cpu_ops, function.__name__, function)


def kernel(function):
    KERNELS.append(function)
    return function


def spans(index, starts):
    """For each request: its place in the batch, its entry of `index`, and the start and end of its tokens."""
    starts = starts.tolist()
    return [(at, slot, starts[at], starts[at + 1]) for at, slot in enumerate(index.tolist())]


@kernel
def gather_block_table_cpu(table, out, index, num_blocks, padded):
    out[: len(index)] = table[index]
    out[len(index) : padded] = 0


@kernel
def compute_slot_mapping_cpu(table, slots, index, starts, positions, size, enabled, pad):
    slots.fill_(pad)
    for _, slot, start, end in spans(index, starts):
        if enabled and slot >= 0:
            slots[start:end] = table[slot, positions[start:end] // size].long() * size + positions[start:end] % size


@kernel
def prepare_prefill_inputs_cpu(ids, following, index, starts, tokens, prefill, computed):
    for _, slot, start, end in spans(index, starts):
        if (done := int(computed[slot])) < prefill[slot]:
            ids[start:end] = tokens[slot, done : done + end - start]


@kernel
def prepare_pos_seq_lens_cpu(index, starts, computed, positions, lengths):
    lengths.zero_()
    for at, slot, start, end in spans(index, starts):
        lengths[at] = computed[slot] + end - start
        positions[start:end] = torch.arange(end - start) + computed[slot]


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, index, last, starts, lengths, prefill, *_):
    ends = starts[1 : len(index) + 1].long() - 1
    decoding = lengths[: len(index)] > prefill[index]
    ids[ends[decoding]] = last.view(-1)[index[decoding]].to(ids.dtype)
    return ends


@kernel
def post_update_cpu(index, computed, last, counts, sampled, num_sampled, rejected, starts, tokens, total):
    for at, slot in enumerate(index.tolist()):
        if slot < 0:
            continue
        if num_sampled[at]:
            last[slot] = tokens[slot, total[slot]] = token = int(sampled[at, 0])
            total[slot] += 1
            if counts is not None:
                counts[slot, token] += 1
        computed[slot] += (0 if starts is None else starts[at + 1] - starts[at]) - rejected[at]


@kernel
def get_prompt_logprobs_token_ids_cpu(_count, starts, index, computed, tokens):
    following = [tokens[slot, computed[slot] + 1 :][: end - start] for _, slot, start, end in spans(index, starts)]
    return torch.cat(following).long()


@kernel
def gumbel_sample_cpu(logits, index, temperatures, seeds, positions, apply_temperature, *_):
    tokens = logits.argmax(-1)
    for at, slot in enumerate(index.tolist()):
        if (temperature := float(temperatures[slot])) > 0:
            generator = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[at]))) % 2**63)
            probs = (logits[at].float() / (temperature if apply_temperature else 1)).softmax(-1)
            tokens[at] = torch.multinomial(probs, 1, generator=generator)
    return tokens


@kernel
def apply_logit_bias_cpu(logits, index, _positions, _num_allowed, _allowed, counts, ids, biases, *_):
    for at, slot in enumerate(index.tolist()):
        logits[at, ids[slot, : counts[slot]].long()] += biases[slot, : counts[slot]]


@kernel
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, isa, **_):
    size, kept = keys.shape[2], (slots[: len(key)] >= 0).nonzero()[:, 0]
    slots = slots[kept]
    keys[slots // size, :, slots % size] = key[kept]
    values[slots // size, :, slots % size] = value[kept]


@kernel
def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, sliding_window, **_
):
    size = key_cache.shape[2]
    for at, length, start, end in spans(seq_lens, query_start_loc):
        blocks = block_table[at, : -(-length // size)]
        keys, values = (
            each[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for each in (key_cache, value_cache)
        )
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        mask = (distance >= 0) & (distance < (sliding_window if sliding_window > 0 else length))
        queries = query[None, start:end].transpose(1, 2)
        attended = scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
        output[start:end] = attended[0].transpose(0, 1).reshape(output[start:end].shape)
