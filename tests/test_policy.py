from pathlib import Path

import pytest

from gradguard import GradGuard, Policy, PolicyError
from gradguard.policy import load_policy

TEXT = "actions: [skip]  # no repairs\nskip:\n  max_share: 5e-1\n"
EXPECTED = Policy(actions=["skip"], skip={"max_share": 0.5})


def test_the_default_preset_spells_out_the_defaults():
    assert load_policy("default") == load_policy(None) == Policy()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_editors_save_it(encoding, newline):
    Path("policy.yaml").write_text(TEXT, encoding, newline=newline)
    assert load_policy("policy.yaml") == load_policy(Path("policy.yaml")) == EXPECTED


def test_an_empty_file_is_the_default():
    Path("policy.yaml").touch()
    assert load_policy("policy.yaml") == Policy()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("action: [skip]", "unknown key `action`"),
        ("skip: {windw: 3}", "unknown key `skip.windw`"),
        ("skip: {max_share: 20}", "`skip.max_share`: .* less than or equal to 1, got 20"),
        ("actions: [ignore]", "'repair', 'skip', 'rollback' or 'observe', got 'ignore'"),
        ("actions: []\nactions: [skip]", "line 2: the key `actions` is repeated"),
        ("- skip", "found a list"),
        ("actions: [skip", "line 1"),
        ("actions: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, message):
    Path("policy.yaml").write_text(text)
    with pytest.raises(PolicyError, match=f"(?s)policy.yaml: .*{message}"):
        GradGuard("policy.yaml")


def test_a_missing_file_lists_the_presets():
    with pytest.raises(PolicyError, match=r"stirct: No such file.*default, observe, strict"):
        GradGuard("stirct")


def test_a_bad_mapping_or_argument():
    with pytest.raises(PolicyError, match="nonfinite_loss"):
        GradGuard({"nonfinite_loss": "repair"})
    with pytest.raises(PolicyError, match="not 3"):
        GradGuard(3)
