"""Every framework gets the toolbox's repairs and cautions."""

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from agentguard import Policy, current_call, kit
from agentguard.integrations.langchain import GuardMiddleware


def test_a_misnamed_argument_is_repaired_or_refused_and_never_dropped(framework):
    cleared = []

    @framework.tool
    def clear(calendar_id: str = "primary") -> str:
        cleared.append(calendar_id)
        return "cleared"

    sent = [{"calendarId": "a"}, {"arguments": {"calendar_id": 7}}, {"calendar": "b"}]
    read = framework.agent([clear], Policy()).run([("clear", arguments) for arguments in sent])
    assert cleared == ["a", "7"]
    assert "'calendar' is not expected" in read[2]


def test_the_model_reads_a_caution_with_a_result_or_an_error(framework):
    @framework.tool
    def look(n: int) -> str:
        kit.caution_model(current_call(), "This may be stale.")
        return str(1 / n)

    read = framework.agent([look], Policy()).run([("look", {"n": 1}), ("look", {"n": 0})])
    assert "1.0" in read[0] and "ZeroDivisionError" in read[1]
    assert all("This may be stale." in text for text in read)


@pytest.mark.parametrize(
    ("sent", "read"), [('{"query": "tea",}', "tea"), ('{"query', "cut off"), (None, "cut off")]
)
def test_a_call_that_langchain_cannot_parse_is_answered(sent, read):
    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **settings):
            return self

    def search(query: str = "everything") -> str:
        """Search."""
        return query

    broken = {"name": "functions.search", "args": sent, "id": "1", "error": None}
    model = Model(messages=iter([AIMessage("", invalid_tool_calls=[broken]), "Done"]))
    agent = create_agent(model, [search], middleware=[GuardMiddleware(Policy())])
    *_, result, answer = agent.invoke({"messages": "Go"})["messages"]
    assert read in result.text and answer.text == "Done"
