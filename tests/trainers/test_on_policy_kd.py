"""On-policy distillation against transformers' own log-probs, with one tokenizer and with two."""

import itertools
import random

import pytest
import torch
import transformers
from support import tiny
from support.experiments import assert_same_run
from support.servers import serving
from tokenizers import normalizers
from torch.testing import assert_close

from alignlib.config.build import build_config
from alignlib.config.compose.request import Request
from alignlib.core.batch import Batch, Row
from alignlib.core.errors import UserError
from alignlib.losses.sampled_kl import shared_out
from alignlib.training.roles import open_sources

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor")

PIECES = ["the", " cat", " ", "é", "naïve", "汉", "字", "😀", "12", "345", ".", "\n"]
# Merges within a character, across characters, and across the edge of one.
STUDENT_MERGES = (("t", "h"), ("Ġ", "c"), ("1", "2"), ("Ã", "©"), ("æ", "±"), ("ð", "Ł"), ("3", "4"))
TEACHER_MERGES = (("h", "e"), ("a", "t"), ("2", "3"), ("4", "5"), ("±", "ī"), ("ī", "å"), ("a", "Ã"), ("Ã", "©"))
SGD = ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.clip_norm=0", "optimizer.momentum=0"]


@pytest.fixture(scope="module")
def opd(prompts_file):
    sizes = ["train.batch_size=7", "train.max_steps=2", "sampling.max_new_tokens=8"]
    return ["algorithm=on-policy-kd", f"data.path={prompts_file}", *sizes]


def byte_model(folder, merges, seed=0, normalizer=None, padding=0):
    tokenizer = tiny.byte_tokenizer(merges)
    tokenizer.backend_tokenizer.normalizer = normalizer
    return tiny.save_model(folder, "llama", seed=seed, tokenizer=tokenizer, vocab_size=len(tokenizer) + padding)


def log_probs(model, prompt, response):
    row = Row(prompt, response)
    return tiny.at_targets(tiny.plain_log_probs(model, row), row)


def graded(run, responses, stopped=False):
    """The student's rows with these responses, as the teacher grades them."""
    run.begin("train", 1)
    prompt = run.plan.data.batch(1, 1).rows[0]
    rollout = Batch([Row(prompt.prompt, response, stopped, record=prompt.record) for response in responses])
    rollout = run.with_teacher(rollout.with_tokens(old_log_probs=run.policy.log_probs(rollout)))
    columns = ("old_log_probs", "teacher_log_probs", "chunk_sizes")
    return prompt, list(zip(*(rollout[name].split(rollout.lengths) for name in columns), strict=True))


def test_a_chunk_is_shared_out_in_proportion():
    assert shared_out([-1.0, -2.0], -1.5) == [-0.5, -1.0]  # so the advantages are 0.5 and 1.0
    assert shared_out([0.0, 0.0], -3.0) == [-1.5, -1.5]


@pytest.mark.parametrize("rewarded", [False, True])
def test_with_one_tokenizer_a_step_is_the_naive_one(rewarded, opd, model):
    student, teacher = model("llama"), model(seed=1)
    reward = [*tiny.reward("vowels"), "algorithm.reward_weight=3"] if rewarded else []
    run = tiny.session(*opd, f"model.path={student}", f"teacher.path={teacher}", *SGD, *reward)
    run.begin("train", 1)
    rollout = run.policy.sample(run.plan.data.batch(1, 7))
    scores = run.score(rollout)["scores"] if rewarded else torch.zeros(7)
    logged = tiny.take_step(run, 1)

    plain, judge = tiny.plain_model(student), tiny.plain_model(teacher)
    own, theirs = (torch.cat([log_probs(m, row.prompt, row.response) for row in rollout.rows]) for m in (plain, judge))
    bonus = 3 * (scores - scores.mean()).repeat_interleave(torch.tensor(rollout.lengths))
    advantages = (theirs - own + bonus).detach()
    (-advantages * own).mean().backward()
    assert logged["loss"] == pytest.approx(-advantages.mean().item(), abs=1e-5)
    assert logged["reverse_kl"] == pytest.approx((own - theirs).mean().item(), abs=1e-5)
    assert (logged["aligned_one_to_one"], logged["ungraded_tokens"]) == (1, 0)
    with torch.no_grad():
        for weight in plain.parameters():
            weight -= 0.1 * weight.grad
        expected = torch.cat([log_probs(plain, row.prompt, row.response) for row in rollout.rows])
    assert (expected - own).abs().max() > 0.1
    assert_close(run.policy.log_probs(rollout), expected, atol=1e-4, rtol=0)


def test_with_two_tokenizers_each_span_has_both_models_log_probs(opd, tmp_path):
    folders = byte_model(tmp_path / "student", STUDENT_MERGES), byte_model(tmp_path / "teacher", TEACHER_MERGES, 1)
    run = tiny.session(*opd, f"model.path={folders[0]}", f"teacher.path={folders[1]}")
    tokenizers = [transformers.AutoTokenizer.from_pretrained(folder) for folder in folders]
    plain = [tiny.plain_model(folder) for folder in folders]
    draws = random.Random(0)
    texts = ["".join(draws.choices(PIECES, k=draws.randint(1, 12))) for _ in range(40)]
    both = [[[*each.encode(text, add_special_tokens=False), tiny.EOS] for each in tokenizers] for text in texts]
    prompt, results = graded(run, [own for own, _ in both], stopped=True)

    sizes = set()
    for ids, (sampled, shares, found_sizes) in zip(both, results, strict=True):
        # A byte-level token is written with a character for each byte.
        edges = [
            list(itertools.accumulate(map(len, each.convert_ids_to_tokens(own)), initial=0))
            for each, own in zip(tokenizers, ids, strict=True)
        ]
        own, theirs = (
            log_probs(m, each.encode(prompt.record.prompt), side)
            for m, each, side in zip(plain, tokenizers, ids, strict=True)
        )
        for start, end in itertools.pairwise(sorted(set(edges[0]) & set(edges[1]))):
            mine, other = (slice(side.index(start), side.index(end)) for side in edges)
            assert_close(sampled[mine], own[mine], atol=1e-4, rtol=0)
            assert_close(shares[mine], own[mine] * theirs[other].sum() / own[mine].sum(), atol=1e-4, rtol=1e-5)
            assert set(found_sizes[mine].tolist()) == {max(len(own[mine]), len(theirs[other]))}
            sizes.add((len(own[mine]), len(theirs[other])))
    assert {(1, 1), (1, 2), (2, 1), (2, 2)} <= sizes


def test_what_the_teacher_cannot_read_gets_no_advantage_and_is_counted(opd, tmp_path):
    student = byte_model(tmp_path / "student", STUDENT_MERGES, padding=60)
    teacher = byte_model(tmp_path / "teacher", TEACHER_MERGES, 1, normalizers.NFKC())
    run = tiny.session(*opd, f"model.path={student}", f"teacher.path={teacher}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(student)
    before, after = (tokenizer.encode(text, add_special_tokens=False) for text in ("a dog ", " is in"))
    unreadable = [
        tokenizer.convert_tokens_to_ids(["æ±"]),  # two bytes of three
        tokenizer.encode("ﬁ", add_special_tokens=False),  # which the teacher reads as two letters
        [len(tokenizer) + 3],
    ]
    _, results = graded(run, [[*before, *odd, *after] for odd in unreadable])
    for odd, (sampled, shares, sizes) in zip(unreadable, results, strict=True):
        expected = [True] * len(before) + [False] * len(odd) + [True] * len(after)
        assert (sizes > 0).tolist() == (shares != sampled).tolist() == expected
    logged = tiny.take_step(run, 1)  # a random model writes all three kinds
    assert logged["ungraded_tokens"] > 10
    assert 0 < logged["aligned_one_to_one"] < 0.8


def test_the_teacher_reads_each_turn_of_an_episode_through_its_own_template(opd, model, tmp_path):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    teacher = model("bytes", chat_template=template)
    game = ["environment=custom", f"environment.target={tiny.SUPPORT}/environments.py:Vowels"]
    roles = [f"model.path={model('llama')}", f"teacher.path={teacher}", "data.template=chatml"]
    run = tiny.session(*opd, *roles, *game, "environment.max_turns=2", "environment.max_context=128")
    run.begin("train", 1)
    rollout = run.with_teacher(run.sample(run.plan.data.batch(1, 7)))
    tokenizer, plain, checked = transformers.AutoTokenizer.from_pretrained(teacher), tiny.plain_model(teacher), 0
    for row, shares in zip(rollout.rows, rollout["teacher_log_probs"].split(rollout.lengths), strict=True):
        messages, lengths = row.episode.messages, row.episode.turn_lengths
        replies = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
        for at, own in zip(replies, shares.split(list(lengths)), strict=True):
            text = messages[at]["content"]
            if len(text) == len(own) and "<" not in str(messages[:at]):  # it has letters alone, and no end token
                context = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, return_dict=False)
                expected = log_probs(plain, context, tokenizer.encode(text, add_special_tokens=False))
                assert_close(own, expected, atol=1e-4, rtol=0)
                checked += at > replies[0]
    assert checked


def as_vllm(folder):
    """Answers the requests of a served teacher from transformers' model. Real vLLM has its own test."""
    tokenizer, plain = transformers.AutoTokenizer.from_pretrained(folder), tiny.plain_model(folder)

    @torch.no_grad()
    def answer(body):
        if isinstance(ids := body["prompt"], str):
            return {"tokens": tokenizer.encode(ids, add_special_tokens=False)}
        if "prompt_logprobs" not in body:
            written = tokenizer.encode(f" {folder.name[:3]}", add_special_tokens=False)
            return {"choices": [{"token_ids": [*written, tiny.EOS], "finish_reason": "stop"}]}
        values = zip(ids[1:], log_probs(plain, ids[:1], ids[1:]).tolist(), strict=True)
        return {"choices": [{"prompt_logprobs": [None, *({token: {"logprob": value}} for token, value in values)]}]}

    return answer


def test_a_served_teacher_gives_the_same_run_and_is_not_loaded(opd, model, tmp_path, monkeypatch):
    teacher = byte_model(tmp_path / "teacher", TEACHER_MERGES, 1)
    same = [*opd, f"model.path={model()}", f"teacher.path={teacher}", *SGD]
    local = tiny.train(*same, f"output_dir={tmp_path / 'local'}")
    monkeypatch.setenv("TEACHER_KEY", "sesame")
    with serving(as_vllm(teacher)) as server:
        (teacher / "model.safetensors").unlink()
        served = [f"teacher.url={server.address}", "teacher.token_variable=TEACHER_KEY"]
        run = tiny.train(*same, *served, f"output_dir={tmp_path / 'served'}")
        with pytest.raises(UserError, match="has other tokens than"):
            tiny.train(*same, *served, f"teacher.path={model()}", f"output_dir={tmp_path / 'wrong'}")
    assert_same_run(run, local)
    assert {each.authorization for each in server.requests} == {"Bearer sesame"}


def test_a_choice_that_shares_the_teachers_path_shares_its_revision():
    words = "algorithm=on-policy-kd teacher.path=team/large teacher.revision=v2 teacher.column=topic"
    choices = "teacher.choices={a:{url:'http://a'},b:{url:'http://b',path:team/other}}"
    sources = open_sources(build_config(Request.parse([*words.split(), choices]).compose()))
    assert [sources[f"teacher.choices.{label}"].settings.revision for label in "ab"] == ["v2", None]


@pytest.mark.parametrize("algorithm", ["on-policy-kd", "seqkd"])
def test_a_column_chooses_the_teacher(algorithm, opd, model, tmp_path):
    folders = byte_model(tmp_path / "maths", TEACHER_MERGES), byte_model(tmp_path / "prose", STUDENT_MERGES)
    rows = [{"prompt": "add", "topic": "Maths"}, {"prompt": "tell", "topic": "prose"}]
    with serving(as_vllm(folders[0])) as maths, serving(as_vllm(folders[1])) as prose:
        words = [*opd[1:], f"algorithm={algorithm}", f"model.path={model()}", "teacher.column=topic"]
        for folder, server in zip(folders, (maths, prose), strict=True):
            words += [f"teacher.choices.{folder.name}.{key}" for key in (f"url={server.address}", f"path={folder}")]
        path = tiny.write_rows(tmp_path / "rows.jsonl", [*rows, {"prompt": "sing", "topic": "song"}])
        with pytest.raises(UserError, match=r"rows.jsonl.* 3 has 'song' in topic"):
            tiny.train(*words, f"data.path={path}", f"output_dir={tmp_path / 'refused'}")
        run = tiny.train(*words, f"data.path={tiny.write_rows(path, rows)}", f"output_dir={tmp_path / 'run'}")
        other = byte_model(tmp_path / "other", TEACHER_MERGES, 5)
        swapped = [f"teacher.choices.maths.path={other}", f"data.path={path}", "train.max_steps=3"]
        with pytest.raises(UserError, match=r"the content of teacher\.choices\.maths is different"):
            tiny.train(*words, *swapped, f"output_dir={run}")
    for folder, server, row in zip(folders, (maths, prose), rows, strict=True):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        asked = [tokenizer.decode(each.body["prompt"]) for each in server.requests if each.path == "/v1/completions"]
        assert asked
        assert all(text.startswith(f"<s>{row['prompt']}") for text in asked)
    assert len(tiny.steps(run)) == 2
