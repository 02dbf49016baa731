"""The distillation algorithms, against plain transformers and against exact enumeration."""

import itertools
import json

import peft
import pytest
import torch
from support import tiny
from support.oracles import distributions, kl, loss_and_norm
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from alignlib import UserError, compose
from alignlib.core.batch import Batch, Row


@pytest.fixture
def pair(offline, model):
    return [*offline, f"model.path={model()}", f"teacher.path={model('llama', seed=1)}"]


SHORT = "sampling.max_new_tokens=8"


def spied(run):
    """A list that receives the batch of each of a run's updates."""
    seen, update = [], run.update
    run.update = lambda batch, **losses: seen.append(batch) or update(batch, **losses)
    return seen


@pytest.mark.parametrize(
    ("student", "teacher"),
    [
        (("gpt2", {"vocab_size": 64}), ("llama", {"vocab_size": 72})),  # two widths of padding
        (("gemma2", {}), ("bloom", {})),
        (("t5", {}), ("t5", {"tied": False, "seed": 1})),
    ],
)
def test_kd_equals_plain_transformers(student, teacher, offline, model):
    folders = [model(name, **options) for name, options in (student, teacher)]
    run = tiny.session(
        *offline,
        "algorithm=kd",
        f"model.path={folders[0]}",
        f"teacher.path={folders[1]}",
        "train.micro_batch_tokens=40",
    )
    rows, (mine, theirs) = run.plan.data.batch(1, 5).rows, map(tiny.plain_generator, folders)
    log_q, log_p = (torch.cat([distributions(plain, row) for row in rows]) for plain in (mine, theirs))
    targets = torch.tensor([token for row in rows for token in row.response])
    loss = (torch.nn.functional.nll_loss(log_q, targets) + kl(log_p.detach(), log_q).mean()) / 2
    metrics = tiny.take_step(run, 1)
    assert [metrics["loss"], metrics["grad_norm"]] == loss_and_norm(mine, loss)


@pytest.mark.parametrize("change", ["adapter", "4bit"])
def test_the_student_learns_from_a_teacher_with_its_adapter_or_quantised(change, offline, model, adapter):
    folder = model("llama")
    if change == "adapter":
        setting, teacher = (
            f"teacher.adapter={adapter}",
            peft.PeftModel.from_pretrained(tiny.plain_model(folder), adapter),
        )
    else:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
        teacher = AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4, dtype=torch.float32)
        for module in teacher.modules():
            module.support_avx512bf16_for_cpu = False  # that kernel rounds to bf16, and fails on layers this narrow
        setting = "teacher.quantization=4bit"
    # The student is the teacher's base model, so the loss would be 0 if the setting were ignored.
    own = ["algorithm=kd", "algorithm.kd_ratio=1", f"model.path={folder}", f"teacher.path={folder}", setting]
    run, student = tiny.session(*offline, *own), tiny.plain_model(folder)
    rows = run.plan.data.batch(1, 5).rows
    with torch.no_grad():
        log_p = torch.cat([distributions(teacher.eval(), row) for row in rows])
    loss = kl(log_p, torch.cat([distributions(student, row) for row in rows])).mean()
    metrics = tiny.take_step(run, 1)
    assert loss > 0.01
    assert [metrics["loss"], metrics["grad_norm"]] == loss_and_norm(student, loss)


@pytest.mark.parametrize("algorithm", ["minillm-kd", "seqkd"])
def test_no_padding_id_is_ever_sampled(algorithm, offline, model):
    folders = [f"model.path={model(vocab_size=64)}", f"teacher.path={model('llama', vocab_size=72)}"]
    run = tiny.session(*offline, f"algorithm={algorithm}", *folders, SHORT)
    seen = spied(run)
    tiny.take_step(run, 1)
    assert max(token for row in seen[0].rows for token in row.response) < len(tiny.TOKENS)


def test_the_default_student_has_a_default_teacher():
    assert compose(["algorithm=kd"]).teacher.path == "openai-community/gpt2"
    with pytest.raises(UserError, match=r"teacher\.path needs a value"):
        compose(["algorithm=kd", "model=opt-125m"])


def test_a_teacher_with_other_tokens_is_refused_but_for_seqkd(offline, model, tmp_path):
    teacher = tiny.save_model(tmp_path, "llama", tokenizer=tiny.make_tokenizer(tiny.TOKENS[:3] + tiny.TOKENS[:2:-1]))
    arguments = [*offline, f"model.path={model()}", f"teacher.path={teacher}"]
    with pytest.raises(UserError, match="or algorithm=seqkd"):
        tiny.inputs(*arguments, "algorithm=kd")
    run = tiny.session(*arguments, "algorithm=seqkd", SHORT, "sampling.top_k=1")
    plain, tokenizer = tiny.plain_model(teacher), run.plan.teacher_template.tokenizer
    for row in run.with_responses(run.plan.data.batch(1, 5)).rows:
        asked = tokenizer(row.record.prompt, return_tensors="pt")
        written = plain.generate(**asked, max_new_tokens=8, do_sample=False)[0, asked.input_ids.shape[1] :]
        assert run.template.response_text(row) == tokenizer.decode(written, skip_special_tokens=True)
        assert (row.response[-1] == tiny.EOS) == row.stopped == (written[-1] == tiny.EOS)


@pytest.mark.parametrize("algorithm", ["kd", "seqkd"])
def test_a_student_with_no_template_takes_the_teachers(algorithm, offline, model, tmp_path):
    tokenizer = tiny.make_tokenizer(chat_template="{% for m in messages %}{{ m.content }}:{% endfor %}")
    teacher = tiny.save_model(
        tmp_path, "gpt2", tokenizer=tokenizer, max_position_embeddings=128 if algorithm == "kd" else 16
    )
    own = [f"algorithm={algorithm}", f"model.path={model()}", f"teacher.path={teacher}"]
    if algorithm == "seqkd":
        own.append(SHORT)
    run = tiny.session(*offline, *own)
    assert {tiny.TOKENS[row.prompt[-1]] for row in run.plan.data.batch(1, 5).rows} == {":"}


def test_seqkd_ignores_gold_replies_and_reuses_the_teachers(pair, tmp_path, caplog):
    caplog.set_level("INFO", "alignlib")
    own = [*pair, "algorithm=seqkd", SHORT, f"data.cache_dir={tmp_path}"]
    first = tiny.session(*own)
    assert not hasattr(first, "teacher")
    expected = tiny.take_step(first, 1)
    (file,) = tmp_path.glob("responses-v1/*.jsonl")
    whole = file.read_bytes()
    assert [json.loads(line)["prompt"] for line in whole.splitlines()] == tiny.PROMPTS
    caplog.clear()
    other_gold = tiny.write_rows(tmp_path / "b.jsonl", [{"prompt": each, "completion": "z"} for each in tiny.PROMPTS])
    assert tiny.take_step(tiny.session(*own, f"data.path={other_gold}"), 1) == expected
    assert "Loading the teacher" not in caplog.text
    file.write_bytes(whole[:-9])  # as after a crash
    assert tiny.take_step(tiny.session(*own), 1) == expected
    assert file.read_bytes() == whole
    file.write_bytes(b"[]\n" + whole)
    caplog.clear()
    assert tiny.take_step(tiny.session(*own), 1) == expected
    assert f"{file}, line 1" in caplog.text and "Loading the teacher" not in caplog.text
    assert file.read_bytes() == b"[]\n" + whole


@pytest.mark.parametrize("same", ["algorithm=gkd algorithm.lam=0", "algorithm=distillm algorithm.validate_every=null"])
def test_with_no_samples_gkd_and_distillm_are_kd(same, pair):
    runs = [tiny.session(*pair, *each.split(), "loss=tvd", "algorithm.kd_ratio=0.4") for each in ("algorithm=kd", same)]
    for step in (1, 2):
        plain, other = (tiny.take_step(run, step) for run in runs)
        assert plain.items() <= other.items()


@pytest.mark.parametrize(
    ("arguments", "last_source"),
    [
        ("algorithm=gkd algorithm.lam=1", "sampled"),
        ("algorithm=distillm algorithm.threshold=1 algorithm.validate_every=null buffer.capacity=5", "replayed"),
    ],
)
def test_sampled_and_replayed_rows_add_no_cross_entropy(arguments, last_source, pair, model):
    run = tiny.session(
        *pair,
        *arguments.split(),
        SHORT,
        "loss=reverse-kl",
        "algorithm.kd_ratio=0.5",
        "optimizer.lr=0",
        "sampling.temperature=0.7",
    )
    seen, plains = spied(run), (tiny.plain_generator(model()), tiny.plain_generator(model("llama", seed=1)))
    for step in (1, 4):  # by the fourth step of three, DistiLLM only replays
        metrics = tiny.take_step(run, step)
        log_q, log_p = (torch.cat([distributions(plain, row) for row in seen[-1].rows]) for plain in plains)
        assert metrics["loss"] == pytest.approx(kl(log_q, log_p).mean().item(), abs=1e-5)
    assert metrics[last_source] == 1
    first, last = ({(*row.prompt, *row.response) for row in batch.rows} for batch in seen)
    assert (last <= first) == (last_source == "replayed")


def test_distillms_threshold_rises_with_the_validation_loss_and_needs_held_out_rows(pair, pairs_file):
    own = [
        *pair,
        "algorithm=distillm",
        SHORT,
        "algorithm.validate_every=1",
        "algorithm.loss_eps=0.01",
        "optimizer.lr=1",
    ]
    with pytest.raises(UserError, match=r"validate_every=null"):
        tiny.session(*own)
    run = tiny.session(*own, f"data.eval_path={pairs_file}")
    first, second = (tiny.take_step(run, step) for step in (1, 2))
    assert second["validation_loss"] > first["validation_loss"] + 0.01
    assert (first["threshold"], second["threshold"]) == (0, 0.1)


@pytest.mark.parametrize(
    "switches", ["", "algorithm.teacher_mix=0", "algorithm.single_step=false algorithm.length_norm=false"]
)
def test_minillm_equals_a_naive_one(switches, pair, model, tmp_path):
    (tmp_path / "a.txt").write_text("some text to read")
    corpus = [f"pretrain.path={tmp_path / 'a.txt'}", "pretrain.coef=0.3", "pretrain.batch_size=1"]
    run = tiny.session(*pair, "algorithm=minillm-kd", SHORT, "buffer.epochs=1", *corpus, *switches.split())
    settings, seen = run.plan.trainer, spied(run)
    metrics, student, teacher = (
        tiny.take_step(run, 1),
        tiny.plain_generator(model()),
        tiny.plain_generator(model("llama", seed=1)),
    )
    ratios, returns, steps = [], [], []
    for row in seen[0].rows:
        log_q, log_p = distributions(student, row), distributions(teacher, row).detach()
        q, p = (tiny.at_targets(each, row).exp() for each in (log_q, log_p))
        ratios.append(q / (settings.teacher_mix * p + (1 - settings.teacher_mix) * q).detach())
        rewards, size = ((p / q).log() / 0.5).tolist(), len(q)
        returns += [
            sum(0.95**k * r for k, r in enumerate(rewards[t:])) / ((size - t) if settings.length_norm else 1)
            for t in range(size)
        ]
        steps.append(kl(log_q, log_p))
    ratio, gains = torch.cat(ratios), torch.tensor(returns)
    gains = (gains - gains.mean()) / gains.std()
    loss = torch.maximum(-gains * ratio, -gains * ratio.clamp(0.8, 1.2)).mean()
    if settings.single_step:
        loss = loss + torch.cat(steps).mean()
    block = Row([tiny.BOS], [*map(tiny.TOKENS.index, "some text to read"), tiny.EOS])
    log_q, log_p = distributions(student, block), distributions(teacher, block).detach()
    loss = loss + 0.3 * (kl(log_p, log_q).mean() - tiny.at_targets(log_q, block).mean()) / 2
    assert [metrics["loss"], metrics["grad_norm"]] == loss_and_norm(student, loss)


def test_mixed_sampling_draws_from_the_mixture(pair, model):
    run, prompt = tiny.session(*pair, "algorithm=minillm-kd", "sampling.max_new_tokens=1"), [1, 5, 6]
    drawn = run.policy.sample(Batch([Row(prompt)] * 6000), teacher_mix=0.4).rows
    shares = torch.tensor([row.response[0] for row in drawn]).bincount(minlength=len(tiny.TOKENS)) / len(drawn)
    q, p = (
        distributions(tiny.plain_generator(each), Row(prompt, [0]))[0].exp()
        for each in (model(), model("llama", seed=1))
    )
    assert (shares - (0.4 * p + 0.6 * q)).abs().max() < 0.015 < 0.04 < (shares - q).abs().max()


def test_distillm2_equals_a_naive_one(pair, model):
    options = [
        "algorithm.rising_weight=true",
        "algorithm.adaptive_skew=true",
        "algorithm.gap_steps=1",
        "optimizer.lr=0",
    ]
    run = tiny.session(*pair, "algorithm=distillm2", SHORT, *options)
    seen, student, teacher = spied(run), tiny.plain_generator(model()), tiny.plain_generator(model("llama", seed=1))
    metrics = [tiny.take_step(run, step) for step in (1, 2)][1]

    def gap(row, side):
        p, q = (tiny.at_targets(distributions(each, row), row).mean().exp().item() for each in (teacher, student))
        return q - p if side else p - q

    loss, b, alphas = 0, 1 + 0.5 * 2 / 3, []
    for side in (0, 1):
        usual = sum(gap(row, side) for row in seen[0].rows[side::2]) / 5
        for row in seen[1].rows[side::2]:
            alphas.append(alpha := min(max(1 - 0.9 * usual / (gap(row, side) + 1e-5), 0.01), 0.1))
            p, q = distributions(teacher, row).exp().detach(), distributions(student, row).exp()
            first, mixed = (q, alpha * q.detach() + (1 - alpha) * p) if side else (p, alpha * p + (1 - alpha) * q)
            loss += (b if side else 2 - b) * kl(first.log(), mixed.log()).mean() / 2
    assert min(alphas) < 0.1
    assert [metrics["loss"], metrics["grad_norm"]] == loss_and_norm(student, loss)


@pytest.mark.parametrize("tied", [True, False])
def test_an_encoder_decoder_samples_what_its_own_forward_pass_scores(tied, offline, model):
    folder = model("t5", tied=tied)
    run = tiny.session(
        *offline, "algorithm=gkd", f"model.path={folder}", f"teacher.path={folder}", "sampling.max_new_tokens=30"
    )
    prompts = Batch(list(run.plan.data.batch(1, 5).rows) * 3)
    rollout, plain = run.policy.sample(prompts), tiny.plain_generator(folder)
    expected = torch.cat([tiny.at_targets(distributions(plain, row), row) for row in rollout.rows])
    torch.testing.assert_close(rollout["old_log_probs"], expected.detach(), atol=1e-4, rtol=0)
    assert tied or len(set(rollout.lengths)) > 1


def test_no_tensor_grows_with_tokens_times_a_vocabulary_of_150000(offline, tmp_path):
    tokens = [*tiny.TOKENS, *(f"<{at}>" for at in range(150_000 - len(tiny.TOKENS)))]
    folder = tiny.save_model(
        tmp_path, "gpt2", tokenizer=tiny.make_tokenizer(tokens), vocab_size=len(tokens), hidden_size=8
    )
    run = tiny.session(*offline, "algorithm=kd", "loss=jsd", f"model.path={folder}", f"teacher.path={folder}")

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    sizes = []
    for rows in (1, 3):
        with Largest() as largest:
            run.plan.trainer.step(run, Batch([Row([at], [5] * 60) for at in range(rows)]))
        sizes.append(largest.size)
    assert sizes[0] == sizes[1] <= 2**23


ON_POLICY = {
    "gkd": "algorithm.lam=1 loss=reverse-kl",
    "distillm": "algorithm.threshold=1 algorithm.validate_every=null buffer.capacity=64",
    "minillm-kd": "buffer.epochs=1",
    "minillm-kd-by-policy-gradient": "buffer.epochs=1 algorithm.single_step=false algorithm.length_norm=false",
    "distillm2": "sampling.top_p=1 sampling.temperature=1",
}


@pytest.mark.parametrize("name", ON_POLICY)
def test_each_on_policy_method_halves_the_exact_reverse_kl_of_sequences(name, tmp_path):
    tokens, length, prompts = tiny.TOKENS[:5], 3, ["".join(each) for each in itertools.product("ab", repeat=4)]
    shape = {"tokenizer": tiny.make_tokenizer(tokens), "vocab_size": len(tokens)}
    student, teacher = (tiny.save_model(tmp_path / str(seed), "gpt2", seed=seed, **shape) for seed in (0, 1))
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": "a"} for prompt in prompts])
    own = [
        f"algorithm={name.removesuffix('-by-policy-gradient')}",
        f"model.path={student}",
        f"teacher.path={teacher}",
        f"data.path={data}",
    ]
    own += [f"sampling.max_new_tokens={length}", "optimizer.lr=3e-3", "train.max_steps=60", "checkpoint.at_end=false"]
    trained = tiny.train(*own, *ON_POLICY[name].split(), f"output_dir={tmp_path / 'run'}") / "model"

    @torch.no_grad()
    def sequence_log_probs(folder):
        """[prompts, sequences]. What follows an EOS is made certain to be token 0, so each sequence counts once."""
        responses = torch.tensor(list(itertools.product(range(len(tokens)), repeat=length)))
        ended = (responses == tiny.EOS).cumsum(1) - (responses == tiny.EOS).int() > 0
        distinct = ~(ended & (responses != 0)).any(1)
        responses, ended, plain, rows = responses[distinct], ended[distinct], tiny.plain_model(folder), []
        for prompt in prompts:
            start = torch.tensor([tiny.BOS, *map(tokens.index, prompt)]).expand(len(responses), -1)
            log_probs = plain(torch.cat([start, responses], 1)).logits[:, -length - 1 : -1].log_softmax(-1)
            rows.append(log_probs.gather(-1, responses[..., None])[..., 0].masked_fill(ended, 0).sum(1))
        assert torch.stack(rows).exp().sum(1).tolist() == pytest.approx([1] * len(prompts), abs=1e-4)
        return torch.stack(rows)

    before, after = (kl(sequence_log_probs(each), sequence_log_probs(teacher)).mean() for each in (student, trained))
    assert after < before / 2
