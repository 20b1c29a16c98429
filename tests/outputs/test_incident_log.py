import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest

from gradguard.outputs import incident_log
from gradguard.outputs.incident_log import append, from_record, read, read_log, to_record
from gradguard.records.incident import Culprit, ElementMap, Excerpt, Fix, Frame, Hop, Incident, Site

FOLDER = Path("logs")
FILE = FOLDER / "incidents.jsonl"
CULPRIT = Culprit(
    "forward",
    op="log",
    file="caf\udce9.py",  # how Python spells a file name that is not UTF-8
    line=3,
    stack=(Frame("a.py", 3, "f", "y = x.log()  # \u2028"),),
    shape=(2, 3),
    discarded_by=Site("where", "a.py", 4, 4, 0, 9),
    excerpt=Excerpt(3, ("y = x.log()",)),
    element_map=ElementMap(("090",)),
)
DETAILED = Incident(7, "repaired", "exact", (CULPRIT,), ("gradients",), path=(Hop("loss", "loss"),), fix=Fix("x"))


def steps(incidents):
    return [incident.step for incident in incidents]


def test_a_record_holds_json_primitives_and_loses_nothing():
    record = to_record(DETAILED)
    assert json.loads(json.dumps(record)) == record
    assert from_record(record) == DETAILED
    append(FOLDER, DETAILED)
    assert read(FILE) == read(FOLDER) == [DETAILED]


def test_the_format_1_sample_opens():
    repaired, skipped = read(Path(__file__).with_name("incidents_format_1.jsonl"))
    assert repaired.culprits[0].discarded_by == Site("where", "train.py", 4, 4, 11, 40)
    assert (skipped.action, skipped.place) == ("skipped", "input x")


def test_a_write_cut_at_any_byte_costs_only_its_line():
    append(FOLDER, Incident(0, "skipped"))
    first = FILE.read_bytes()
    append(FOLDER, Incident(1, "skipped"))
    both = FILE.read_bytes()
    for length in range(len(first) + 1, len(both) - 1):
        FILE.write_bytes(both[:length])
        append(FOLDER, Incident(2, "skipped"))
        log = read_log(FILE)
        assert (steps(log.incidents), log.damaged_lines) == ([0, 2], 1)


def test_a_newer_format_is_refused():
    FOLDER.mkdir()
    FILE.write_text('{"format": 2, "when": 0}\n')
    with pytest.raises(ValueError, match=r"incidents.jsonl:1: .*format 2.*up to 1: upgrade"):
        read(FILE)


@pytest.mark.parametrize(("record", "cause"), [([], "no format number"), ({"format": 1, "step": 0}, "action")])
def test_something_else_is_not_an_incident(record, cause):
    with pytest.raises(ValueError, match=cause):
        from_record(record)


def test_a_long_run_keeps_its_first_and_latest_incidents(monkeypatch):
    monkeypatch.setattr(incident_log, "MAX_FILE_BYTES", 10 * len(json.dumps(to_record(Incident(100, "skipped")))))
    for step in range(100, 125):
        append(FOLDER, Incident(step, "skipped"))
    assert (steps(read(FOLDER)), read_log(FOLDER).dropped_files) == (list(range(100, 125)), 0)
    for step in range(125, 225):
        append(FOLDER, Incident(step, "skipped"))
    log = read_log(FOLDER)
    assert (steps(log.incidents), log.dropped_files) == ([*range(100, 110), *range(210, 225)], 10)
    assert len(list(FOLDER.glob("*.jsonl"))) == 3


@pytest.mark.parametrize(
    ("end", "kept"), [(b"", [0]), (b"\n" + json.dumps(to_record(DETAILED)).encode(), [0, 7])], ids=["last", "inner"]
)
def test_a_line_over_the_limit_is_damaged_and_never_held_whole(monkeypatch, end, kept):
    monkeypatch.setattr(incident_log, "MAX_LINE_BYTES", 2**20)
    append(FOLDER, Incident(0, "skipped"))
    read(FILE)  # builds the validator
    FILE.write_bytes(FILE.read_bytes() + b"x" * 20 * 2**20 + end)
    tracemalloc.start()
    try:
        log, peak = read_log(FILE), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (steps(log.incidents), log.damaged_lines, log.oversized_lines) == (kept, 1, 1)
    assert peak < 5 * 2**20


def test_a_long_field_opens_and_what_would_not_fit_is_written_without_its_source(monkeypatch):
    long = replace(DETAILED, culprits=(replace(CULPRIT, expression="x" * 100_000),))
    append(FOLDER, long)
    assert read(FILE) == [long]
    FILE.unlink()
    monkeypatch.setattr(incident_log, "MAX_LINE_BYTES", 100_000)
    append(FOLDER, long)
    assert [(each.place, each.culprits[0].expression) for each in read(FILE)] == [(long.place, None)]


@pytest.mark.parametrize("shape", [[9] * 100_000, [2**63], [-1]], ids=["long", "large", "negative"])
def test_a_shape_that_no_tensor_has_is_damage(shape):
    append(FOLDER, replace(DETAILED, culprits=(replace(CULPRIT, shape=shape),)))
    assert read_log(FILE).damaged_lines == 1
