from html.parser import HTMLParser
from importlib import metadata
from pathlib import Path

from agentguard import Budget, CircuitBreaker, configure, guard, session
from agentguard.testing import HTTPFault, inject_faults
from tests.support.kinds import Script, attempt


class Page(HTMLParser):
    def __init__(self, cli):
        super().__init__()
        configure(record=None)
        self.size = cli("report", "t.db", "--json").data["bytes"]
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(Path("report.html").read_text("utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += f" {data}"


def test_answers_where_money_went_what_failed_and_what_was_stopped(cli, clock):
    dear = guard(lambda: clock.advance(60), name="dear", cost=1.5)
    flaky = guard(lambda: 1, name="flaky", cost=0.5, circuit_breaker=CircuitBreaker(2))
    configure(record="t.db")
    with session("chat", budget=Budget(4)), inject_faults(flaky, HTTPFault(503), rate=1):
        for tool in [flaky] * 5 + [dear] * 3:
            attempt(tool)
    text = Page(cli).text
    assert "Where did the money go? $4.00 dear $3.00 · 75% flaky $1.00 · 25%" in text
    assert "5 failed or met an open circuit flaky 5 · 100% of its calls" in text
    assert "4 refused, 50% of calls Circuit open 3 Over budget 1" in text
    assert "HTTPFault: 503 Service Unavailable" in text
    assert "flaky opened 2030-01-01 00:00:00" in text
    assert "chat 2030-01-01 00:00:00 · 2 min · 8 calls · 2 failed · 4 refused · $4.00" in text
    assert text.count("dear 60 s · $1.50") == 2


def test_a_long_session_shows_its_latest_calls_beside_an_older_one(cli):
    configure(record="t.db")
    for name, calls in (("short", 2), ("long", 100)):
        with session(name):
            for number in range(calls):
                guard(lambda: 1, name=f"<{name} {number}>")()
    timelines = Page(cli).text.partition("Sessions")[2]
    assert (timelines.count("<short"), timelines.count("<long")) == (2, 40)
    assert "<long 99>" in timelines


def test_recorded_text_stays_text_and_nothing_is_fetched(cli):
    text = "\"'><script>go()</script><img src=x onerror=go()>{{7*7}}"
    tool = guard(lambda: 1, name=text, cost=1, circuit_breaker=CircuitBreaker(1))
    configure(record="t.db")
    with session(text, tenant=text), inject_faults(tool, OSError(text)):
        attempt(tool)
        attempt(tool)
    page = Page(cli)
    assert text in page.text
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not any(name == "src" or name.startswith("on") for name, _ in page.attributes)
    assert all(value.startswith("#") for name, value in page.attributes if name == "href")


def test_the_page_stays_small_whatever_was_recorded(cli, clock):
    def fail():
        clock.advance(1000)
        raise OSError('"' * 5000)

    tools = [guard(fail, name=f"{n}" + "'" * 500, cost=1, max_retries=1) for n in range(100)]
    configure(record="t.db")
    for number in range(20):
        with session(f"{number}" + "<" * 500):
            for tool in tools[number % 2 :: 2]:
                attempt(tool)
    assert Page(cli).size < 2_000_000


def test_shows_suspect_results_as_do_stats_and_show(cli):
    shell = guard(lambda code: {"exit_code": code}, name="shell", verify_response=True)
    configure(record="t.db")
    with session("chat"):
        shell(0), shell(1), shell(2)
    section = Page(cli).text.partition("Suspect results")[2].partition("Stopped by")[0]
    assert "shell 2 " in section
    assert "the command failed, by its `exit_code`" in section
    assert cli("stats", "t.db", "--json").data[0]["suspect"] == 2
    steps = cli("show", "t.db", "chat", "--json").data
    assert [event["name"] for step in steps for event in step["events"]] == ["response_suspect"] * 2


def test_a_failure_behind_a_fallback_shows_its_cause(cli):
    configure(record="t.db")
    guard(Script(ConnectionError("the carrier is down")).body, fallback=lambda x=None: 1)()
    assert "ConnectionError: the carrier is down" in Page(cli).text.partition("Errors")[2]


def test_a_dash_is_standard_output_and_a_filter_that_matches_nothing_says_so(cli):
    configure(record="t.db")
    guard(lambda: 1, name="refund")()
    configure(record=None)
    assert all("refund" in cli(each, "t.db", "-o", "-").out for each in ("export", "report"))
    assert not Path("-").exists()
    for command in ("stats", "sessions", "export", "report"):
        assert "none matches --tool refnd" in cli(command, "t.db", "--tool", "refnd").err


def test_the_command_gives_its_version(cli):
    assert cli("--version").out == f"agentguard {metadata.version('agentguard')}\n"
