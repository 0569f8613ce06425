"""Names one share of a layer's state, from outside of any call."""

from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from agentguard.core import settings
from agentguard.core.session import Session
from agentguard.core.wrappers import chain_of
from agentguard.errors import ConfigurationError


class Share(NamedTuple):
    """What `layer.of(...)` was given."""

    tenant: str | None
    session: Session | str | None
    tool: str | None
    key: Any

    @classmethod
    def checked(cls, tenant: Any, session: Any, tool: Any, key: Any) -> "Share":
        if chain := chain_of(tool):
            tool = chain.tool.name
        named = None if isinstance(session, Session) else session
        for name, value in (("tenant", tenant), ("session", named), ("tool", tool)):
            if value is not None:
                settings.text(name, value)
        return cls(tenant, session, tool, key)

    def require(self, layer: str, needed: str | None, allowed: set[str]) -> None:
        """Refuse a share that the layer does not have, which no call would ever be counted in."""
        given = {name for name, value in self._asdict().items() if value is not None}
        if needed and needed not in given:
            raise ConfigurationError(f"this {layer} has a share for each {needed}; give {needed}=")
        for name in sorted(given - allowed - {needed}):
            raise ConfigurationError(
                f"this {layer} has no share for each {name}; leave out {name}=, or change its per="
            )

    def as_session(self) -> Session:
        """Return its session, or as much of one as it takes to find a state."""
        if isinstance(self.session, Session):
            return self.session
        named: Any = SimpleNamespace(id=self.session, tenant=self.tenant)
        named.key = Session._named_key(named, self.session or "")
        named.owner = SimpleNamespace(**vars(named))
        return cast(Session, named)
