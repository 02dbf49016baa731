"""Tiny random checkpoints of any of transformers' architectures, and the three checks that each must pass.

`PYTHONPATH=tests python -m support.zoo` runs them on every causal architecture, for the table in docs/models.md.
"""

import json
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from torch.testing import assert_close
from transformers.models.auto import modeling_auto as auto

from alignlib.core.batch import Batch, Row
from alignlib.core.errors import UserError
from alignlib.losses.language import cross_entropy
from alignlib.models import classes, shrinking
from alignlib.models.export import prepare_export
from alignlib.models.settings import SamplingSettings
from support import tiny

DEPTH = 4
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
# What real checkpoints state, and transformers' defaults lack.
LACKING = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "nemotron": {"num_key_value_heads": 8},
    **{name: {"head_dim": 128} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"text_config": {"rope_parameters": MROPE}} for name in ("qwen2_vl", "qwen2_5_vl", "glm4v")},
}


def small_config(model_type, depth=DEPTH, **options):
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(LACKING.get(model_type, {}))))
    settings = shrinking.shrunken(config, chosen_experts=2).to_dict()
    for part in (settings, *(value for key, value in settings.items() if key in config.sub_configs and value)):
        key = next((key for key in ("num_hidden_layers", "n_layer", "num_layers", "depth") if key in part), None)
        if depth and key and (whole := part[key]) and whole > depth:
            part |= {name: own[:depth] for name, own in part.items() if isinstance(own, list) and len(own) == whole}
            part[key] = depth
        if "eos_token_id" in part:
            part["eos_token_id"] = tiny.EOS
    return type(config).from_dict(settings | options)


def save_model(folder, model_type, **options):
    """With four blocks if the architecture then runs, and otherwise with all."""
    for depth in (DEPTH, None):
        try:
            config = small_config(model_type, depth, **options)
            kind = classes.language_model_class(config)._model_mapping[type(config)]
            model = shrinking.random_model(kind, config, seed=1)
            model(input_ids=torch.tensor([[50, 51, 52] * 7]), use_cache=False)
            break
        except Exception:
            if not depth:
                raise
    model.generation_config = transformers.GenerationConfig(eos_token_id=tiny.EOS)
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def check(folder, home):
    """Raises unless training, sampling and the export all agree with transformers. Returns the `Architecture`."""
    data = tiny.write_rows(home / "rows.jsonl", tiny.PAIRS)
    settings = ["algorithm=sft", "data.template=plain", "train.micro_batch_tokens=80", "parallel=single"]
    run = tiny.session(*settings, f"model.path={folder}", f"data.path={data}")
    policy, plain = run.policy, getattr(transformers, _class_in(folder)).from_pretrained(folder).eval()
    plain.set_attn_implementation("eager")
    draws = random.Random(0)

    def tokens(count):
        return [draws.randrange(40, 90) for _ in range(count)]

    def log_probs(row):
        return tiny.at_targets(tiny.plain_log_probs(plain, row), row)

    shared = tokens(19)  # longer than every window
    rows = [Row(shared, tokens(9)), Row(shared, tokens(4)), Row(tokens(1), tokens(30)), Row(tokens(5), tokens(2))]
    loss = policy.backward(Batch(rows), cross_entropy)["loss"]
    expected = -torch.cat(list(map(log_probs, rows))).mean()
    expected.backward()
    assert_close(loss, expected.item(), atol=1e-4, rtol=1e-5)
    gradients = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
    largest = max(gradient.norm() for gradient in gradients.values())
    for name, gradient in gradients.items():
        error = (policy.engine.network.model.get_parameter(name).grad - gradient).norm()
        assert error <= 1e-3 * max(gradient.norm(), 1e-2 * largest), f"{name}: {error} of {gradient.norm()}"

    prompts = [shared, shared, tokens(1), tokens(6), tokens(6)]
    rollout = policy.sample(Batch([Row(prompt) for prompt in prompts], (0,)), SamplingSettings(max_new_tokens=6))
    assert_close(rollout["old_log_probs"], policy.log_probs(rollout), atol=1e-4, rtol=1e-5)
    assert_close(rollout["old_log_probs"], torch.cat(list(map(log_probs, rollout.rows))), atol=1e-4, rtol=1e-5)

    prepare_export(policy.spec, run.learners["policy"].weights(), torch.float32).save_model(home / "export")
    assert _class_in(home / "export") == _class_in(folder)
    exported, report = type(plain).from_pretrained(home / "export", output_loading_info=True)
    assert not (report["missing_keys"] or report["unexpected_keys"])
    exported.set_attn_implementation("eager")
    assert_close(tiny.plain_log_probs(exported.eval(), rows[0]), tiny.plain_log_probs(plain, rows[0]))
    return policy.spec.source.architecture


def _class_in(folder):
    return json.loads((folder / "config.json").read_text())["architectures"][0]


def _check_oracle(folder):
    """Some random models magnify rounding so much that transformers does not agree with itself."""
    kind, row = getattr(transformers, _class_in(folder)), Row([50], list(range(40, 68)))
    first, second = (kind.from_pretrained(folder).eval() for _ in range(2))
    second.set_attn_implementation("eager")
    assert_close(tiny.plain_log_probs(first, row), tiny.plain_log_probs(second, row), atol=1e-4, rtol=0)


def outcome(model_type, home):
    try:
        if not classes.is_causal(transformers.AutoConfig.for_model(model_type, **LACKING.get(model_type, {}))):
            return None
        folder = save_model(home / "model", model_type)
        _check_oracle(folder)
    except Exception:
        return "Not tried, as no sound tiny one could be built"
    try:
        found = check(folder, home)
    except UserError as error:
        print(model_type, "is refused:", error, file=sys.stderr)
        return "Refused"
    except Exception as error:
        print(model_type, "is WRONG:", " ".join(repr(error).split())[:300], file=sys.stderr)
        return "WRONG"
    kinds = [kind for kind, has in (("experts", found.has_experts), ("recurrent layers", found.is_recurrent)) if has]
    return ("Packed" if found.packs else "Padded") + (f", with {' and '.join(kinds)}" if kinds and found.packs else "")


def main(names):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    found = defaultdict(list)
    for name in names or sorted(
        {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    ):
        with tempfile.TemporaryDirectory() as home:
            found[outcome(name, Path(home))].append(name)
    print("| Path | Model types |\n|---|---|")
    for kind in sorted(filter(None, found), key=lambda kind: (not kind.startswith("Pack"), kind[0] == "N", kind)):
        print(f"| {kind} ({len(found[kind])}) | {', '.join(found[kind])} |")
    return "WRONG" in found


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
