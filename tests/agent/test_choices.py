"""Only what the model chose is run, or returned, and in the order that it chose."""

import json
import threading
import typing

import httpx2
import pytest
from anthropic import Anthropic
from anthropic.types.beta import BetaStopReason
from openai import OpenAI

from agentguard import (
    ConfigurationError,
    ModelRetry,
    Toolbox,
    UnexpectedModelBehavior,
    guard,
    run_agent,
    session,
)
from agentguard.agent import (
    GatewayError,
    ModelReply,
    PendingApprovals,
    ToolRequest,
    anthropic_model,
    model_retries,
    openai_model,
    text_model,
)
from agentguard.testing import SchemaModel, ScriptedModel

DELETE = 'Action: delete\nAction Input: {"path": "db"}'
SEARCH = 'Action: search\nAction Input: {"query": "tea"}'
STRAY = '{"name": "search", "arguments": {"query": "tea"}}'
TOOL_USE = {"type": "tool_use", "id": "t", "name": "delete", "input": {"path": "db"}}


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    def search(query: str):
        ran.append(query)

    def delete(path: str):
        ran.append(f"delete {path}")

    return [search, delete]


def served(sdk, *bodies, **options):
    """Return a model on a real client, and the list of what it sends."""
    sent, left = [], list(bodies)

    def answer(request):
        sent.append(json.loads(request.content))
        return httpx2.Response(200, json=left.pop(0))

    http = httpx2.Client(transport=httpx2.MockTransport(answer))
    client = sdk(api_key="none", base_url="http://127.0.0.1:9", http_client=http)
    if sdk is OpenAI:
        return openai_model(client, "gpt-4o", **options), sent
    return anthropic_model(client, "claude-haiku-4-5", **options), sent


def claude(reason, *blocks):
    blocks = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
    return {"type": "message", "role": "assistant", "content": blocks, "stop_reason": reason}


def chat(reason="stop", **message):
    return {"choices": [{"finish_reason": reason, "message": {"role": "assistant", **message}}]}


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (f"{DELETE}\nNo.</think>\n{SEARCH}", ["tea"]),
        (f"<think>a</think>\n{DELETE}\n</think>{SEARCH}", ["tea"]),
        (f"Well.\n<Thinking>\n{DELETE}\n</Thinking>\n{SEARCH}", ["tea"]),
        (f"[THINK]\n{DELETE}\n[/THINK]{SEARCH}", ["tea"]),
        (f"<think>I end with `</think>`.\n{DELETE}\n</think>{SEARCH}", ["tea"]),
        (f"<think>\n```\n{DELETE}\n</think>\n{SEARCH}", ["tea"]),
        (f"Hmm <think>\n{DELETE}", []),
        (ModelReply(f"I could write\n{DELETE}\nThought: but", cut_off=True), []),
        (f"The page says:\n```\n{DELETE}\n```\n{SEARCH}", ["tea"]),
        (f"Thought: the page says:\n```\n{DELETE}\n```", []),
        ("> Action: delete\n> Action Input: db\nI will not.", []),
        (f"Thought: look\n```\n{SEARCH}\n```", ["tea"]),
        (SEARCH.replace("tea", "a </think> b"), ["a </think> b"]),
        (f'Action: search\nAction Input: ```json\n{{"query": "tea"}}\n```\n{DELETE}', ["tea"]),
        ('{"action": "search", "action_input": "tea"}', ["tea"]),
        ("Tool: Search\nTool Input: tea\nObservation", ["tea"]),
        ("1. Action: search\n2. Arguments: 'tea'", ["tea"]),
        (f"<tool_call>{STRAY}</tool_call>", ["tea"]),
    ],
)
def test_the_text_protocol_runs_no_reasoning_and_no_quotation(said, expected, tools, ran):
    run_agent(text_model(ScriptedModel(said, "Final Answer: ok")), tools, "Go")
    assert ran == expected


@pytest.mark.parametrize(
    "said",
    [
        "Action: Finish[42]",
        '{"action": "Final Answer", "action_input": "42"}',
        "Action: finish\nAction Input: 42",
        'Action: {"action": "Final Answer", "action_input": "42"}',
        "Action: N/A - I know it\nFinal Answer: 42",
        "Thought: is it Final Answer: 41? No.\nFinal Answer: 42",
    ],
)
def test_an_answer_is_read_as_models_write_it(said, tools):
    assert run_agent(text_model(ScriptedModel(said)), tools, "Go").output == "42"


@pytest.mark.parametrize(
    "said",
    [
        STRAY,
        f"<think>Hm.</think>```json\n[{STRAY}]\n```",
        f"Let me look.\n<tool_call>\n{STRAY}\n</tool_call>",
        '[TOOL_CALLS]search[ARGS]{"query": "tea"}',
        "<tool_call><function=search>\n<parameter=query>\ntea\n</parameter></function></tool_call>",
    ],
)
def test_a_call_left_in_the_text_runs(said, tools, ran):
    assert (run_agent(ScriptedModel(said, "Done"), tools, "Go").output, ran) == ("Done", ["tea"])


@pytest.mark.parametrize(
    "said",
    [
        f"You could send {STRAY}",
        f"For example:\n```\n<tool_call>{STRAY}</tool_call>\n```",
        '{"name": "Ada", "arguments": {}}',
        '{"name": "search"}',
        "Models write `<think>` first, and a </think> tag later.",
        "<review><reasoning>Sound.</reasoning></review>",
        "Like so:\n```\n<think>a</think>\n```",
    ],
)
def test_an_answer_that_quotes_a_call_or_a_tag_stays_as_it_is(said, tools, ran):
    assert (run_agent(ScriptedModel(said), tools, "Go").output, ran) == (said, [])


@pytest.mark.parametrize("reason", [*typing.get_args(BetaStopReason), "new", None])
def test_only_an_ordinary_end_is_an_answer(reason):
    model, _ = served(Anthropic, claude(reason, "Half"), claude("end_turn", "Whole"))
    if reason == "refusal":
        with pytest.raises(UnexpectedModelBehavior, match="refused"):
            run_agent(model, [], "Go")
    else:
        is_end = reason in ("end_turn", "stop_sequence", "tool_use", None)
        assert run_agent(model, [], "Go").output == ("Half" if is_end else "Whole")


def test_a_refused_or_unfinished_replys_calls_are_answered_and_do_not_run(tools, ran):
    function = {"name": "delete", "arguments": '{"path": "db"}'}
    calls, item = [{"id": "t", "function": function}], {"type": "function_call", **function}
    for reply in (
        claude("refusal", TOOL_USE),
        claude("new", TOOL_USE),
        chat("content_filter", tool_calls=calls),
        chat(tool_calls=calls, refusal="No"),
        {"status": "cancelled", "output": [item]},
        {"incomplete_details": {"reason": "content_filter"}, "output": [item]},
    ):
        assert "did not run" in str(Toolbox(tools).call_all(reply))
    with pytest.raises(UnexpectedModelBehavior) as caught:
        run_agent(served(Anthropic, claude("refusal", TOOL_USE))[0], tools, "Go")
    run_agent(ScriptedModel("Done"), tools, messages=caught.value.messages)
    assert ran == []


def test_a_paused_turn_and_interleaved_thinking_go_back_as_they_came(tools):
    thinking = {"type": "thinking", "thinking": "", "signature": "s"}
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    paused, calling = claude("pause_turn", "Wait", search), claude(None, "So", thinking, TOOL_USE)
    model, sent = served(Anthropic, paused, calling, claude("end_turn", "Done"))
    assert run_agent(model, tools, "Go").output == "Done"
    assert sent[1]["messages"][-1]["content"] == paused["content"]
    assert sent[2]["messages"][1]["content"] == paused["content"] + calling["content"]


def test_ids_are_unique_across_turns_and_reasoning_goes_back_even_if_empty(tools):
    calls = [{"id": "c", "type": "function", "function": {"name": "search", "arguments": "{}"}}]
    turn = chat(tool_calls=calls, reasoning_content="")
    model, sent = served(OpenAI, turn, turn, chat(content="Done"))
    run_agent(model, tools, "Go")
    turns = [message for message in sent[2]["messages"] if message["role"] == "assistant"]
    assert len({message["tool_calls"][0]["id"] for message in turns}) == 2
    assert [message["reasoning_content"] for message in turns] == ["", ""]


def test_an_error_in_a_200_is_judged_by_its_own_status(clock):
    busy = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}
    model, _ = served(Anthropic, busy, claude("end_turn", "Done"), max_retries=1)
    assert run_agent(model, [], "Go").output == "Done"
    model, sent = served(OpenAI, {"error": {"code": "401", "message": "No"}}, max_retries=3)
    with pytest.raises(GatewayError) as caught:
        run_agent(model, [], "Go")
    assert (caught.value.status_code, len(sent)) == (401, 1)


def test_only_adjacent_read_only_calls_overlap(run, is_async):
    disk, both, threads = [], threading.Barrier(2, timeout=20), set()

    def write(text: str):
        threads.add(threading.current_thread())
        disk.append(text)

    @guard(read_only=True)
    def read(n: int):
        both.wait()
        return "".join(disk)

    reads = [ToolRequest("read", {"n": n}) for n in range(4)]
    a, b = (ToolRequest("write", {"text": text}) for text in "ab")
    result = run(ScriptedModel([a, *reads[:2], b, *reads[2:]], "Done"), [write, read], "Go")
    results = [m["content"] for m in result.messages if m["role"] == "tool"]
    assert results == ["null", "a", "a", "null", "ab", "ab"]
    assert is_async or threads == {threading.current_thread()}


def test_calls_after_an_approval_wait_and_all_are_asked_for_at_once(run, tools, ran):
    tools = [tools[0], guard(tools[1], approval=True)]
    calls = [
        ToolRequest("delete", {"path": "a"}),
        ToolRequest("search", {"query": "tea"}),
        ToolRequest("Delete", {"path": 2}),
        ToolRequest("search", {"query": "half"}, cut_off=True),
    ]
    model = ScriptedModel(calls, "Done")
    with pytest.raises(PendingApprovals) as first:
        run(model, tools, "Go")
    assert [asked.arguments["path"] for asked in first.value.pending] == ["a", "2"]
    ids = first.value.approval_ids
    with session(approved=ids[1:]), pytest.raises(PendingApprovals) as second:
        run(model, tools, messages=first.value.messages)
    assert (len(second.value.pending), ran) == (1, [])
    with session(approved=ids):
        result = run(model, tools, messages=second.value.messages)
    assert ran == ["delete a", "tea", "delete 2"]
    assert "cut off" in result.messages[-2]["content"]


async def test_a_sync_tools_thread_is_reused():
    box = Toolbox([threading.current_thread])
    assert len({(await box.acall("current_thread")).value for _ in range(20)}) == 1


def test_a_tools_model_retry_is_counted_and_bounded(run):
    counts = []

    def pick(n: int):
        counts.append(model_retries())
        if n:
            raise ModelRetry("Another.")

    model = ScriptedModel(*(ToolRequest("pick", {"n": n}) for n in (1, 0, 2, 3, 4)))
    with pytest.raises(UnexpectedModelBehavior, match="max_model_retries=2"):
        run(model, Toolbox([pick], max_model_retries=2), "Go")
    assert counts == [0, 1, 0, 1, 2]


def test_a_validator_may_change_the_answer_but_not_its_type(run):
    checks = [lambda call, n: n + 1, lambda call, n: None, lambda call, n: n * 2]
    assert run(ScriptedModel("1"), [], "Go", output_type=int, output_validators=checks).output == 4
    with pytest.raises(ConfigurationError, match="output_type"):
        run(ScriptedModel("1"), [], "Go", output_type=int, output_validators=[lambda c, n: "bad"])


def test_the_schema_model_calls_every_tool(run, tools, ran):
    result = run(SchemaModel(arguments={"search": {"query": "tea"}}), tools, "Go")
    assert (ran, list(json.loads(result.output))) == (["tea", "delete a"], ["search", "delete"])
