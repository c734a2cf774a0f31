"""The `serve` command."""

import logging
import resource
import socket
from ipaddress import ip_address

from orchestrator.config.schema import Recipe
from orchestrator.core.errors import UsageError, require_extra

_OPEN_FILES = 10_240

logger = logging.getLogger(__name__)


def serve_recipe(recipe: Recipe, host: str, port: int, sessions: int) -> None:
    require_extra("serve", "openenv", "openenv")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"--host {host} --port {port}: cannot listen there: {error.strerror}") from None
    with listener:
        from orchestrator.commands.openenv_server import serve

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if most < 0 else most, most))  # a session takes four
        address, port = listener.getsockname()[:2]
        if not ip_address(address).is_loopback:
            logger.warning("There is no authentication: whoever can reach this port can run the environment.")
        logger.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
        serve(recipe, listener, sessions)
