import json

import pytest

from agentguard import ConfigurationError, ResponseVerifier
from tests.verification import traffic
from tests.verification.traffic import an_order, flags, responses, trained


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "baseline.json"
    trained().save_baseline(path)
    return path


def test_a_loaded_baseline_protects_from_the_first_call(saved):
    probes = [an_order(), an_order(without="id"), an_order(total=1e9), an_order(items=[{}]), ""]
    assert flags(ResponseVerifier(baseline=saved), probes) == [False, True, True, True, True]


@pytest.mark.parametrize("api", traffic.APIS)
def test_a_loaded_baseline_accepts_what_it_was_learned_from(api):
    loaded = ResponseVerifier(baseline=trained(api, 200).export_baseline(), learn=False)
    assert not any(flags(loaded, responses(api, 200)))


def test_loading_and_exporting_again_changes_nothing(saved):
    assert ResponseVerifier(baseline=saved).export_baseline() == json.loads(saved.read_text())


def test_a_reviewer_can_make_a_field_optional(saved):
    data = json.loads(saved.read_text())
    data["tools"][""]["forms"]["object"]["fields"]["total"]["optional"] = True
    saved.write_text(json.dumps(data), encoding="utf-16")
    assert not ResponseVerifier(baseline=str(saved)).verify(an_order(without="total")).is_anomalous


def test_a_frozen_baseline_adopts_nothing(saved):
    frozen = ResponseVerifier(baseline=saved, learn=False)
    assert all(flags(frozen, [an_order(without="id", seed=n) for n in range(20)]))


def test_reset_goes_back_to_the_start(saved):
    loaded, learned = ResponseVerifier(baseline=saved), trained()
    for verifier in (loaded, learned):
        flags(verifier, [an_order(without="id")] * 10)
        verifier.reset()
    assert loaded.verify(an_order(without="id")).is_anomalous
    assert learned.export_baseline()["tools"] == {}


def test_an_export_holds_no_values_and_no_keys_that_are_ids():
    record = {"type": "hunter", "salary": 73519, "by": {"ada@example.com": 1, "u-881234": 2}}
    text = json.dumps(trained(lambda rng: record).export_baseline())
    assert "salary" in text
    assert not any(secret in text for secret in ("hunter", "73519", "ada@", "881234"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"seen"', '"sean"', "forms.object"),
        ('"string"', '"text"', "types"),
        ("{", "", "line"),
        (": 1,", ": 2,", "version"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(saved, old, new, cause):
    saved.write_text(saved.read_text().replace(old, new, 1))
    with pytest.raises(ConfigurationError, match=cause):
        ResponseVerifier(baseline=saved)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="absent"):
        ResponseVerifier(baseline=tmp_path / "absent.json")


def edited(change, count=30):
    data = trained(count=count).export_baseline()
    change(data["tools"][""], data["tools"][""]["forms"]["object"])
    return data


@pytest.mark.parametrize("count", [1, 10])
@pytest.mark.parametrize("learn", [True, False])
def test_a_small_baseline_is_still_a_contract(count, learn):
    verifier = ResponseVerifier(baseline=trained(count=count).export_baseline(), learn=learn)
    assert all(flags(verifier, [an_order(without="id"), an_order(total=None), [1], None, {}, ""]))


@pytest.mark.parametrize(
    ("change", "probe", "is_rejected"),
    [
        (lambda tool, root: tool["accepted"].append("list"), [1], False),
        (lambda tool, root: tool["accepted"].append("null"), None, False),
        (lambda tool, root: tool["accepted"].append("empty body"), "", False),
        (lambda tool, root: tool["accepted"].clear(), an_order(), True),
        (lambda tool, root: root["fields"].update(tax={"types": ["number"]}), an_order(), True),
        (
            lambda tool, root: root["fields"].update(tax={"types": ["number"], "optional": True}),
            an_order(tax="1"),
            True,
        ),
        (lambda tool, root: root["fields"]["id"]["types"].append("null"), an_order(id=None), False),
        (lambda tool, root: root["fields"].pop("id"), an_order(without="id"), False),
    ],
)
def test_an_edit_does_what_it_says_and_outlasts_a_save(change, probe, is_rejected):
    verifier = ResponseVerifier(baseline=edited(change), learn=False)
    for loaded in (verifier, ResponseVerifier(baseline=verifier.export_baseline())):
        result = loaded.verify(probe)
        assert (result.is_anomalous, result.is_suspect) == (is_rejected, False)


@pytest.mark.parametrize(
    ("change", "on_the_line"),
    [
        (lambda tool, root: tool["accepted"].append("Object"), '"Object"'),
        (lambda tool, root: tool["forms"].update(lsit={"types": ["list"]}), '"lsit"'),
        (lambda tool, root: root["types"].append("null"), '"types"'),
        (lambda tool, root: root["fields"]["id"].update(optinal=True), '"optinal"'),
        (lambda tool, root: root["fields"]["id"].update(types=[]), '"types": []'),
        (lambda tool, root: root["fields"]["customer"].update(types=["string"]), '"fields"'),
        (lambda tool, root: root["fields"]["items"]["items"].update(optional=True), '"optional"'),
        (lambda tool, root: root["fields"].update(twice={"types": ["null"]}), '"total"'),
    ],
)
def test_an_edit_that_cannot_work_is_refused_with_its_line(saved, change, on_the_line):
    text = json.dumps(edited(change), indent=2).replace('"twice"', '"total"')
    saved.write_text(text)
    with pytest.raises(ConfigurationError) as caught:
        ResponseVerifier(baseline=saved)
    line = int(str(caught.value).partition("(line ")[2].partition(",")[0])
    assert on_the_line in text.splitlines()[line - 1]
