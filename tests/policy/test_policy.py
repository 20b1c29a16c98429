import json
import pickle
import time
from pathlib import Path

import jsonschema
import lightning as L
import pytest
import yaml
from lightning.pytorch.cli import LightningCLI

from gradguard import GradGuard, GuardWarning, Policy, PolicyError
from gradguard.policy import load_policy

CONFIGS = Path(__file__).parents[2] / "configs"
TEXT = "actions: [skip]  # no repairs, café\nskip:\n  max_share: 5e-1\n"
EXPECTED = Policy(actions=["skip"], skip={"max_share": 0.5})
OVERRIDES = """
repair: {accept: [exact], exclude: [log]}
modules:
  encoder: {repair: {exclude: [sqrt]}, nonfinite_loss: skip}
  "*.head": {actions: [skip]}
  encoder.head: {actions: []}
registry:
  - {target: ops.Render, replacement: "ops:safe_render"}
"""


def from_text(text):
    Path("policy.yaml").write_text(text)
    return load_policy("policy.yaml")


def test_the_default_preset_spells_out_the_defaults():
    assert load_policy("default") == load_policy(None) == Policy()
    assert yaml.safe_load((CONFIGS / "default.yaml").read_text()) == Policy().model_dump(mode="json")


@pytest.mark.parametrize("name", ["default", "strict", "observe", "resilient"])
def test_a_preset_loads_by_name_and_fits_the_schema(name):
    file = CONFIGS / f"{name}.yaml"
    assert load_policy(name) == load_policy(name.title()) == load_policy(file)
    jsonschema.validate(yaml.safe_load(file.read_text()), json.loads((CONFIGS / "policy.schema.json").read_text()))


def test_the_published_schema_is_current_and_describes_every_key():
    schema = json.loads((CONFIGS / "policy.schema.json").read_text())
    assert schema == Policy.model_json_schema(), "run `gradguard check --schema > configs/policy.schema.json`"
    for section in (schema, *schema["$defs"].values()):
        assert all("description" in key for key in section["properties"].values()), section["title"]
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(yaml.safe_load(OVERRIDES))
    assert not any(map(validator.is_valid, [{"skip": {"max_share": 2}}, {"action": []}, {"actions": ["wait"]}]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_editors_save_it(encoding, newline):
    Path("policy.yaml").write_text(TEXT, encoding, newline=newline)
    assert load_policy("policy.yaml") == load_policy(Path("policy.yaml")) == EXPECTED


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("", {}),
        ("---\n# nothing yet\n", {}),
        ("skip:\nmodules:\nregistry:\nrepair:\n  exclude:\n", {}),
        ("Actions: SKIP\t# a tab\nSKIP: {Max_Share: '1e-3'}", {"actions": ["skip"], "skip": {"max_share": 0.001}}),
        ("skip: {window: 1e3, max_consecutive: 010}", {"skip": {"window": 1000, "max_consecutive": 10}}),
        ("rollback: {every_n_steps: 1_000}", {"rollback": {"every_n_steps": 1000}}),
        ("spike: yes\nreproducers: No", {"spike": {"sigmas": 6}, "reproducers": {"keep": 0}}),
        ("spike: off\nreproducers: true", {}),
        ("repair: {exclude: Encoder}", {"repair": {"exclude": ["Encoder"]}}),
        ("modules: {1.10: {}, no: {}, Head: }", {"modules": {"1.10": {}, "no": {}, "Head": {}}}),
        ("registry: {target: a.b, replacement: a.c}", {"registry": [{"target": "a.b", "replacement": "a.c"}]}),
        (
            "modules: {a: &a {actions: [], nonfinite_loss: skip}, b: {<<: *a, actions: skip}}",
            {"modules": {k: {"actions": v, "nonfinite_loss": "skip"} for k, v in [("a", []), ("b", ["skip"])]}},
        ),
    ],
)
def test_a_file_as_people_write_it(text, settings):
    assert from_text(text) == Policy(**settings)


def test_a_mapping_is_read_as_leniently():
    policy = load_policy({"Actions": "Skip", "spike": True, "modules": {0: {"actions": ()}}})
    assert (policy.actions, policy.spike.window, policy.for_module("0.conv").actions) == (("skip",), 128, ())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\naction: [skip]", "2: unknown key `action`. Did you mean `actions`"),
        ("Skip:\n  window: 3\n  Max_Shar: 1", "3: unknown key `skip.max_shar`. Did you mean `max_share`"),
        ("modules:\n  Net:\n    repair:\n      acept: []", "4: .*Did you mean `accept`"),
        ("skip:\nmax_share: 0.1", "2: .*It belongs under `skip`"),
        ("skip:\n  spike: yes", "2: .*It belongs at the top level"),
        ("colour: red", "1: .*The keys here are actions, nonfinite_loss"),
        ("skip: {max_share: 20}", "1: `skip.max_share`: .* less than or equal to 1, got '20'"),
        ("skip: {window: yes}", "1: `skip.window`: should be a valid integer"),
        ("skip: {window: 2.5}", "1: `skip.window`: should be a valid integer"),
        ("spike: {sigmas: nan}", "1: `spike.sigmas`: should be a finite number"),
        ("rollback: yes", "1: `rollback`: should hold the keys every_n_steps, keep, max_rollbacks"),
        ("actions:\n- repair\n- skp", "3: .*got 'skp'. Did you mean `skip`"),
        ("actions: repair, skip", "1: .*A list goes in brackets"),
        ("actions:", r"1: `actions`: should be a list, or \[\] for none"),
        ("actions: [skip, repair]", r"1: .*`skip` cannot come before `repair`.*Use \[repair, skip\]"),
        ("actions: [rollback, skip]", "1: .*`rollback` cannot come before `skip`"),
        ("modules:\n  a: {actions: [observe, skip]}", "2: .*`observe` cannot come before `skip`"),
        ("modules:\n  a: {repair: {preinstall: []}}", "2: .*`preinstall` holds for the whole model"),
        ("actions: [skip, skip]", "1: .*`skip` is listed twice"),
        ("actions: []\nactions: [skip]", "2: the key `actions` is repeated"),
        ("skip:\n  window: 1\n  Window: 2", "3: the key `Window` is repeated"),
        ("registry:\n- target: a.b", "2: `registry.0.replacement` is missing"),
        ("registry:\n- target: a.b\n  replacement: my file.py", "3: .*should be an import path"),
        ("- skip", "1: .*found a list"),
        ("actions: [skip\n", "2: not valid YAML.* from line 1"),
        ("skip:\n\twindow: 3", "2: .*not tabs"),
        ("modules:\n  *.head: {}", "2: .*needs quotes"),
        ("actions: []\n---\nactions: []", "2: .*another document"),
        ("actions: !!python/object/apply:os.mkdir [ran]", "1: the tag `!!python/object/apply:os.mkdir` is not allowed"),
        ('"\\e[2J": 1', r"1: unknown key `\\x1b\[2j`"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(text, message):
    Path("policy.yaml").write_text(text)
    with pytest.raises(PolicyError, match=f"^policy.yaml:{message}"):
        GradGuard("policy.yaml")
    assert not Path("ran").exists()


def test_a_legacy_encoding_is_named():
    Path("policy.yaml").write_text(TEXT, "cp1252")
    with pytest.raises(PolicyError, match=r"policy.yaml:\d: .*Save it as UTF-8"):
        load_policy("policy.yaml")


def laughs(template):
    return "a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {template % (f'*a{n}, ' * 9)}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 1_000_001, "over 1 MB"),
        (laughs("[%s]"), "aliases"),
        (laughs("{<<: [%s]}"), "aliases"),
        ("actions: &loop [*loop]", "aliases"),
        ("- " * 400_000, "nested too deeply"),
    ],
    ids=["large", "alias bomb", "merge bomb", "cycle", "deep"],
)
def test_an_oversized_file_is_refused_at_once(text, message):
    start = time.process_time()
    with pytest.raises(PolicyError, match=message):
        from_text(text)
    assert time.process_time() - start < 2


def test_a_missing_file_lists_the_presets():
    with pytest.raises(PolicyError, match=r"stirct: No such file.*`strict`.*default, observe, resilient, strict"):
        GradGuard("stirct")


def test_a_bad_mapping_or_argument():
    with pytest.raises(PolicyError, match="nonfinite_loss"):
        GradGuard({"nonfinite_loss": "repair"})
    with pytest.raises(PolicyError, match=r"`skip.window`: should be a number, got True\nunknown key `spikes`"):
        Policy(skip={"window": True}, spikes=None)
    with pytest.raises(PolicyError, match="not 3"):
        GradGuard(3)


@pytest.mark.parametrize(
    "copied", [lambda p: p, lambda p: pickle.loads(pickle.dumps(p)), lambda p: Policy(**p.model_dump())]
)
def test_overrides_reach_children_inherit_the_rest_and_survive_a_copy(copied):
    policy = copied(from_text(OVERRIDES))
    inner = policy.for_module("encoder.layers.0")
    assert (inner.repair.accept, inner.repair.exclude, inner.nonfinite_loss) == (("exact",), ("sqrt",), "skip")
    assert (policy.for_module("decoder.head").actions, policy.for_module("encoder.head").actions) == (("skip",), ())
    assert policy.for_module("encoder2") == policy.for_module(None) == policy


def guard_from_lightning_cli(policy, monkeypatch):
    callback = {"class_path": "gradguard.GradGuard", "init_args": {"policy": policy}}
    Path("config.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": [callback], "logger": False}}))
    monkeypatch.setattr("sys.argv", ["train.py", "--config", "config.yaml"])
    cli = LightningCLI(L.LightningModule, run=False, seed_everything_default=False)
    Path("saved.yaml").write_text(cli.parser.dump(cli.config))
    monkeypatch.setattr("sys.argv", ["train.py", "--config", "saved.yaml"])
    again = LightningCLI(L.LightningModule, run=False, seed_everything_default=False)
    first, second = (next(c for c in each.trainer.callbacks if isinstance(c, GradGuard)) for each in (cli, again))
    assert first.policy.model_dump() == second.policy.model_dump(), "the config that Lightning saves must read back"
    return first


@pytest.mark.parametrize(
    "policy",
    [None, "resilient", "policy.yaml", {"Actions": "skip", "spike": True}, {"spike": {}}, yaml.safe_load(OVERRIDES)],
)
def test_lightning_cli_passes_a_policy_through(policy, monkeypatch):
    Path("policy.yaml").write_text(OVERRIDES)
    assert guard_from_lightning_cli(policy, monkeypatch).policy.model_dump() == load_policy(policy).model_dump()


def test_lightning_cli_names_a_bad_key(monkeypatch):
    with pytest.raises(ValueError, match="Did you mean `window`"):
        guard_from_lightning_cli({"skip": {"windw": 3}}, monkeypatch)


@pytest.mark.parametrize(
    ("written", "glob", "doubt"),
    [
        ("sqrt, log", "sqrt, log", "is read as one glob.*in brackets"),
        ("[sqrt; log]", "sqrt; log", "is read as one glob"),
        ("sqrt log", "sqrt log", "is read as one glob"),
        ("'[sqrt, log]'", "[sqrt, log]", "is read as one glob"),
        ("\u201csqrt\u201d", "\u201csqrt\u201d", "keeps its quotation marks"),
        ("[\u2018*.head\u2019]", "\u2018*.head\u2019", "keeps its quotation marks"),
        ("[sqrt\u00a0]", "sqrt\u00a0", "keeps its spaces"),
        ("sqrt\u200b", "sqrt\u200b", "keeps its spaces and invisible characters"),
        ("\u2013 sqrt", "\u2013 sqrt", "keeps its dash"),
    ],
)
def test_a_glob_that_was_likely_mistyped_loads_as_it_is_with_a_warning(written, glob, doubt):
    with pytest.warns(GuardWarning, match=f"policy.yaml:2: `repair.exclude`: .* {doubt}"):
        assert from_text(f"repair:\n  exclude: {written}\n").repair.exclude == (glob,)


def test_globs_under_modules_and_from_python_get_the_warning_too():
    with pytest.warns(
        GuardWarning, match="policy.yaml:2: `modules`: 'a, b' .* a key of its own\npolicy.yaml:3: `repair"
    ):
        from_text("modules:\n  a, b:\n    repair: {exclude: sqrt log}\n")
    for policy in ({"repair": {"exclude": "sqrt, log"}}, Policy(repair={"exclude": "sqrt, log"})):
        with pytest.warns(GuardWarning, match="is read as one glob"):
            GradGuard(policy)


def test_ordinary_globs_get_no_warning(recwarn):
    globs = ("*/my models/*", "my model.py:12", "blocks.[0,1].*", "[!a]*", "modèle.py", "layer-1", "it's.py")
    assert load_policy({"repair": {"exclude": globs}}).repair.exclude == globs
    assert not recwarn


def test_a_module_that_halts_is_more_than_observed():
    assert Policy(actions=["observe"], modules={"head": {"nonfinite_loss": "observe"}}).only_observes
    assert not Policy(actions=["observe"], modules={"head": {"actions": []}}).only_observes
