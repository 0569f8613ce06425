import pytest

from agentguard import Toolbox
from agentguard.agent import ModelReply, text_model
from agentguard.testing.models import ScriptedModel


def search(query: str, limit: int = 3):
    """Search the web."""
    return f"hits for {query}"


BOX = Toolbox([search])


def read(said):
    return text_model(ScriptedModel(said))([{"role": "user", "content": "Go"}], BOX.schemas())


def results_of(said):
    calls = read(said).tool_calls
    return [not c.cut_off and BOX.call(c.name, c.arguments).value for c in calls]


@pytest.mark.parametrize(
    "said",
    [
        'Thought: look\nAction: search\nAction Input: {"query": "x"}',
        'thought: look\r\naction: search\r\naction input: {"query": "x"}\r\n',
        '**Thought:** look\n**Action:** `search`\n**Action Input**:\n```json\n{"query": "x"}\n```',
        "```\nAction 1: search\nAction Input 1: {'query': 'x'}\n```",
        'Action: search Action Input: {"query": "x"}',
        'Action: search({"query": "x"})',
        'Action: search\n{"query": "x"}',
        'Action:\n```json\n{"action": "search", "action_input": {"query": "x"}}\n```',
        "Action: search[x]",
        "Action: search\nAction Input: x",
        'Action: search\nAction Input: "x"',
        "<think>\nFinal Answer: no\n</think>\nAction: search\nAction Input: x",
        "Action: search\nAction Input: x\nObservation: made up\nFinal Answer: made up",
        "Action: search\nAction Input: x\nAction: search\nAction Input: y",
    ],
)
def test_an_action_is_read_as_models_write_it(said):
    assert results_of(said) == ["hits for x"]


def test_a_label_inside_an_argument_is_text():
    said = 'Action: search\nAction Input: {"query": "the Final Answer: 42"}'
    assert results_of(said) == ["hits for the Final Answer: 42"]


@pytest.mark.parametrize(
    "said",
    [
        'Action: search\nAction Input: {"query": "x',
        'Action: search\nAction Input: "x',
        'Action: search(query="x")',
        "Action: search for it on the web",
        ModelReply("Action: search\nAction Input: half a quer", cut_off=True),
    ],
)
def test_doubtful_input_is_not_guessed(said):
    (result,) = results_of(said)
    assert not result


@pytest.mark.parametrize(
    ("said", "answer"),
    [
        ("Final Answer: 42", "42"),
        ("Thought: I know it. Final Answer: 42", "42"),
        ("Thought: easy\nAction: None\nAction Input: None\n**Final Answer:** 42", "42"),
        ("Final Answer: Steps:\nAction: call us\nObservation: none", None),
        ("Final Answer:\n```py\n1\n```", "```py\n1\n```"),
    ],
)
def test_a_final_answer_is_all_that_follows_its_label(said, answer):
    reply = read(said)
    assert (reply.text, reply.problem) == (answer or said.removeprefix("Final Answer: "), "")
    assert not reply.tool_calls


@pytest.mark.parametrize(
    "said",
    [
        "I think it is 42",
        "Thought: hmm",
        "Action: ???",
        "Observation: made up\nFinal Answer: 42",
        "Final Answer: 42\nAction: search\nAction Input: x",
    ],
)
def test_anything_else_gets_the_format_again(said):
    assert "Action Input:" in read(said).problem


def test_a_run_speaks_plain_alternating_turns_and_drops_invented_results(run):
    inner = ScriptedModel(
        "Let me see",
        "Action: search\nAction Input: x\nObservation: made up",
        "Thought: done\nFinal Answer: Found",
    )
    result = run(text_model(inner), BOX, "Go")
    assert (result.output, result.usage.requests, inner.tools) == ("Found", 3, [])
    system, *turns = inner.requests[-1]
    assert "- search: Search the web." in system["content"]
    assert [turn["role"] for turn in turns] == ["user", "assistant"] * 2 + ["user"]
    assert [turn["content"] for turn in turns[-2:]] == [
        "Action: search\nAction Input: x",
        "Observation: hits for x",
    ]
