"""Make new `openai` clients cheap: reading the certificates takes 30 ms or more, and the endpoint needs none."""

from collections.abc import Callable
from typing import Any

from httpx2._transports import default as transports


def load_certificates_on_first_use() -> Callable[[], None]:
    """Returns the way back. Given no context, an HTTPS connection makes the very one that its client would have."""
    at_once = vars(transports)["create_ssl_context"]

    def only_if_special(verify: Any = True, cert: Any = None, trust_env: bool = True) -> Any:
        return None if verify is True and cert is None and trust_env else at_once(verify, cert, trust_env)

    vars(transports)["create_ssl_context"] = only_if_special
    return lambda: vars(transports).update(create_ssl_context=at_once)
