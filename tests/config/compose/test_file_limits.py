"""Settings that are too large, too deep or expand too far are refused by a limit, and those below it work."""

import json
import pickle
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from omegaconf.grammar_visitor import GrammarVisitor
from support.team_files import write

from alignlib import Run, UserError, compose
from alignlib.cli.main import main
from alignlib.config import limits
from alignlib.config.compose import yaml_files
from alignlib.config.compose.experiment import SHIPPED


def doubling(first, step, count=30):
    """Lines a0, a1 and so on, in which `step` has a @ for the name of the line before."""
    return f"a0: {first}\n" + "".join(f"a{n}: {step.replace('@', f'a{n - 1}')}\n" for n in range(1, count))


def anchored(first, step):
    return "".join(
        line.replace(": ", f": &{line.partition(':')[0]} ", 1) + "\n" for line in doubling(first, step).splitlines()
    )


def free_form(text):
    """The lines as the values of a section that takes any keys."""
    return "data:\n  template_kwargs:\n" + "".join(f"    {line}\n" for line in text.splitlines())


def chain(count, line):
    files = {f"f{n}.yaml": line.replace("@", f"f{n + 1}") for n in range(count)}
    return files | {f"f{count}.yaml": "seed: 7", "a.yaml": "extends: f0"}


def presets(files):
    return {f"model/{name}": text for name, text in files.items() if name != "a.yaml"} | {"a.yaml": "model: f0"}


ALIASES = anchored("[x, x]", "[*@, *@, *@]")
DOUBLED_TEXT = doubling("x", "'${.@}${.@}'")
# The files of each case, the file that the message names, and the limit.
PAST_LIMITS = {
    "aliases": ({"a.yaml": ALIASES}, "a.yaml", limits.MOST_VALUES),
    "merge keys": ({"a.yaml": anchored("{x: 1}", "{<<: [*@, *@, *@]}")}, "a.yaml", limits.MOST_VALUES),
    "aliases of a long text": ({"a.yaml": f"a: &a {'x' * 10**5}\nb: [{'*a,' * 99}]"}, "a.yaml", limits.MOST_BYTES),
    "aliases that deepen": ({"a.yaml": anchored("[x]", "[[[*@]]]")}, "a.yaml", limits.MOST_LEVELS),
    "an alias to itself": ({"a.yaml": "a: &a [*a]"}, "a.yaml", limits.MOST_LEVELS),
    "a merge of itself": ({"a.yaml": "a: &a {b: {<<: *a}}"}, "a.yaml", limits.MOST_LEVELS),
    "nested lists": ({"a.yaml": "a: " + "[" * 10**5 + "]" * 10**5}, "a.yaml", limits.MOST_LEVELS),
    "nested sections": ({"a.yaml": "".join(" " * n + "a:\n" for n in range(150))}, "a.yaml", limits.MOST_LEVELS),
    "a long dotted key": ({"a.yaml": "a." * 400 + "a: 1"}, "a.yaml", limits.MOST_LEVELS),
    "a huge file": ({"a.yaml": "seed: 1\n" + "# padding\n" * 300_000}, "a.yaml", limits.MOST_BYTES),
    "many values": ({"a.yaml": f"sampling.stop: [{'x,' * 60_000}]"}, "a.yaml", limits.MOST_VALUES),
    "a long number": ({"a.yaml": "seed: 0x" + "f" * 9000}, "a.yaml", limits.MOST_DIGITS),
    "a diamond": (chain(25, "extends: [@, @]"), "a.yaml", limits.MOST_FILES),
    "a diamond of defaults": (chain(25, "defaults: [@, @]"), "a.yaml", limits.MOST_FILES),
    "a diamond of stages": (chain(25, "stages: {a: {extends: @}, b: {extends: @}}"), "a.yaml", limits.MOST_FILES),
    "a long chain": (chain(150, "extends: @"), "a.yaml", limits.LONGEST_CHAIN),
    "a large base, often": (
        {"a.yaml": "extends: [b, b, b]", "b.yaml": f"sampling.stop: [{'x,' * 20_000}]"},
        "a.yaml",
        limits.MOST_VALUES,
    ),
    "aliases in a base": ({"a.yaml": "extends: b", "b.yaml": ALIASES}, "b.yaml", limits.MOST_VALUES),
    "many stages": (
        {"a.yaml": json.dumps({"stages": {f"s{n}": {} for n in range(501)}})},
        "a.yaml",
        limits.MOST_STAGES,
    ),
    "aliases in a preset": ({"a.yaml": "model: b", "model/b.yaml": ALIASES}, "b.yaml", limits.MOST_VALUES),
    "aliases in a preset's base": (
        {"a.yaml": "model: b", "model/b.yaml": "defaults: [{optional /x/y@lora: [c]}]", "x/y/c.yaml": ALIASES},
        "c.yaml",
        limits.MOST_VALUES,
    ),
    "a diamond of presets": (presets(chain(25, "defaults: [@, /model/@]")), "f0.yaml", limits.MOST_FILES),
    "a chain of presets": (presets(chain(400, "defaults: [@]")), "f0.yaml", limits.LONGEST_CHAIN),
    "doubling texts": ({"a.yaml": free_form(DOUBLED_TEXT)}, "a.yaml", limits.MOST_INTERPOLATIONS),
    "doubling lists": (
        {"a.yaml": free_form(doubling("[x]", "['${..@}', '${..@}']"))},
        "a.yaml",
        limits.MOST_INTERPOLATIONS,
    ),
    "doubling through a resolver": (
        {"a.yaml": free_form(doubling("x", "'${oc.select:.@,0}${oc.select:.@,0}'"))},
        "a.yaml",
        limits.MOST_INTERPOLATIONS,
    ),
    "doubling with many arguments": (
        {"a.yaml": free_form(doubling("x", "'${oc.select:.@,[" + "1," * 100 + "1]}${.@}'", 9))},
        "a.yaml",
        limits.MOST_INTERPOLATIONS,
    ),
    "a long text, often": (
        {"a.yaml": free_form(f"a: {'x' * 10**5}\nb: '{'${.a}' * 999}'")},
        "a.yaml",
        limits.MOST_BYTES,
    ),
    "many interpolations": ({"a.yaml": f"log.group: '{'${seed}' * 10**5}'"}, "a.yaml", limits.MOST_INTERPOLATIONS),
    "nested interpolations": ({"a.yaml": "seed: " + "${" * 500 + "a" + "}" * 500}, "a.yaml", limits.MOST_LEVELS),
    "a chain of interpolations": ({"a.yaml": free_form(doubling("x", "${.@}", 300))}, "a.yaml", limits.MOST_LEVELS),
    "sections that hold each other": (
        {"a.yaml": free_form("a: {x: '${..b}'}\nb: {y: '${..a}'}")},
        "a.yaml",
        limits.MOST_LEVELS,
    ),
    "interpolations that deepen": (
        {"a.yaml": free_form(doubling("x", "[[[['${data.template_kwargs.@}']]]]", 12))},
        "a.yaml",
        limits.MOST_LEVELS,
    ),
}


def write_all(files, folder):
    for name, text in files.items():
        write(folder / name, text)
    return str(folder / "a.yaml")


def assert_refused(words, place, limit, capsys):
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert place in line
    assert f"(the limit is {limit:,})" in line
    assert len(line) < 400


@pytest.mark.parametrize("case", PAST_LIMITS)
def test_a_file_past_a_limit_gets_one_line_with_its_name_and_the_limit(case, tmp_path, capsys):
    files, place, limit = PAST_LIMITS[case]
    assert_refused([write_all(files, tmp_path), "--cfg", "job"], place, limit, capsys)


@pytest.mark.parametrize(
    ("word", "limit"),
    [
        ("sampling.stop=" + "[" * 500 + "]" * 500, limits.MOST_LEVELS),
        ("data.template_kwargs=" + "{a:" * 500 + "1" + "}" * 500, limits.MOST_LEVELS),
        ("seed=" + "int(" * 500 + "1" + ")" * 500, limits.MOST_LEVELS),
        ("data" + ".a" * 500 + "=1", limits.MOST_LEVELS),
        ("seed='" + "${" * 500 + "a" + "}" * 500 + "'", limits.MOST_LEVELS),
        ("sampling.stop=[" + "x," * 60_000 + "x]", limits.MOST_VALUES),
        ("seed=" + "9" * 5000, limits.MOST_DIGITS),
    ],
    ids=lambda value: str(value)[:25],
)
def test_an_override_past_a_limit(word, limit, capsys):
    assert_refused([word, "--cfg", "job"], word[:4], limit, capsys)


@pytest.mark.parametrize(
    ("text", "words", "limit"),
    [
        ("seed: 1", ["seed=range(1000000000)"], limits.MOST_JOBS),
        ("seed: 1", ["optimizer.lr=shuffle(range(0,1,1e-30))"], limits.MOST_JOBS),
        ("seed: 1", ["seed=range(200)", "train.batch_size=range(1,200)"], limits.MOST_JOBS),
        ("hydra.sweeper.params.seed: range(0,inf)", [], limits.MOST_JOBS),
        ("hydra.sweeper.params.seed: '" + "[" * 500 + "'", [], limits.MOST_LEVELS),
        (
            "hydra:\n job:\n  env_set:\n" + "".join(f"   {line}\n" for line in DOUBLED_TEXT.splitlines()),
            ["seed=1,2"],
            limits.MOST_INTERPOLATIONS,
        ),
    ],
    ids=range(6),
)
def test_a_sweep_past_a_limit(text, words, limit, tmp_path, capsys):
    assert_refused(["-m", write(tmp_path / "a.yaml", text), *words], "a.yaml", limit, capsys)
    assert not (tmp_path / "runs").exists()


def test_a_dict_that_is_given_to_run():
    deep, doubled = {}, {"a0": "x"} | {f"a{n + 1}": f"${{.a{n}}}" * 2 for n in range(30)}
    deep["a"] = deep
    for values, excess in ((deep, "levels of nesting"), (doubled, "uses of")):
        with pytest.raises(UserError, match=f"The settings: too many {excess}"):
            Run({"data": {"template_kwargs": values}})


def test_a_dict_from_python_that_holds_itself():
    part = {"name": "length"}
    part["weight"] = part
    with pytest.raises(UserError, match="reward: too many levels") as refused:
        compose(reward=[part])
    assert str(pickle.loads(pickle.dumps(refused.value))) == str(refused.value)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.yaml": "log: {group: '${.project}', project: '${.group}'}"}, "log.project: Recursive interpolation"),
        ({"a.yaml": "model: b", "model/b.yaml": "defaults: [c]", "model/c.yaml": "defaults: [b]"}, "includes itself"),
        ({"a.yaml": "seed: !!int x"}, "a.yaml: not valid YAML"),
        ({"a.yaml": "seed: !!set {a}"}, "a.yaml: not valid YAML"),
        ({"a.yaml": "seed: ${a"}, "a.yaml: not valid YAML"),
        ({"a.yaml": "a few words"}, "must hold keys and values"),
    ],
)
def test_loops_and_odd_values_get_a_message(files, message, tmp_path):
    with pytest.raises(UserError, match=message):
        compose([write_all(files, tmp_path)])


def test_thousands_of_unknown_keys_are_counted_and_not_listed(tmp_path):
    with pytest.raises(UserError, match="4,950 more keys are not known either, starting with key50") as refused:
        compose([write(tmp_path / "a.yaml", "".join(f"key{n}: 1\n" for n in range(5000)))])
    assert len(str(refused.value).splitlines()) == 51


def test_aliases_merges_and_interpolations_below_the_limits_work(tmp_path):
    text = f"""
optimizer: &adam {{lr: 1e-4, betas: [0.8, 0.9]}}
critic_optimizer: {{<<: *adam, lr: 2e-4}}
log.group: seed-${{seed}}-${{optimizer.lr}}
data.system: '{"[{" * 200} \\${{literal}}'
{free_form(doubling("x", "'${.@}${.@}'", 8))}"""
    evaluate = GrammarVisitor.visitInterpolation
    config = compose([write(tmp_path / "a.yaml", text)])
    assert (config.critic_optimizer.lr, config.critic_optimizer.betas) == (2e-4, [0.8, 0.9])
    assert (config.log.group, config.data.template_kwargs.a7) == ("seed-0-0.0001", "x" * 128)
    assert config.data.system.endswith("[{ ${literal}")
    assert GrammarVisitor.visitInterpolation is evaluate


def test_a_file_that_is_named_many_times_is_parsed_once(tmp_path, monkeypatch):
    parse, parsed = yaml_files._parse, []
    monkeypatch.setattr(yaml_files, "_parse", lambda text, path: parsed.append(path) or parse(text, path))
    assert compose([write_all(chain(8, "extends: [@, @]"), tmp_path)]).seed == 7
    assert len([path for path in parsed if path.parent == tmp_path]) == 10


def test_the_longest_chain_and_the_deepest_values_work_and_can_be_saved_and_read_again(tmp_path):
    depth = limits.MOST_LEVELS - 2
    deep = "data.template_kwargs=" + "{a:" * depth + "1" + "}" * depth
    config = compose([write_all(chain(limits.LONGEST_CHAIN - 2, "extends: @"), tmp_path), deep])
    assert config.seed == 7
    assert compose([write(tmp_path / "saved.yaml", OmegaConf.to_yaml(config))]) == config


def test_every_shipped_file_reads_as_omegaconf_reads_it():
    files = list(SHIPPED.rglob("*.yaml"))
    assert files
    for file in files:
        assert yaml_files.load_yaml(file) == OmegaConf.to_container(OmegaConf.load(file))


def test_the_docs_state_each_limit():
    page = (Path(__file__).parents[3] / "docs/configuration.md").read_text().partition("## Limits")[2]
    stated = [value for name, value in vars(limits).items() if name.startswith(("MOST_", "LONGEST_"))]
    assert len(stated) > 1
    assert [value for value in stated if f"| {value:,} |" not in page] == []
