"""Look a dataset up on the Hub, without reading its rows."""

import json

from validate_model.loaders.hub_http import HubClient, NotFound, endpoint
from validate_model.schema.errors import CannotCheck

_MAX_RESPONSE_BYTES = 64 * 2**20


def is_on_the_hub(name: str) -> bool:
    """Whether a dataset is on the Hub; raises ``CannotCheck`` if it is gated or the Hub fails."""
    client, url = HubClient(f"datasets/{name}"), f"{endpoint()}/api/datasets/{name}"
    try:
        info = json.loads(client.get(url, _MAX_RESPONSE_BYTES).body)
    except NotFound:
        return False
    except (ValueError, RecursionError):
        raise CannotCheck(f"{endpoint()} does not answer like a Hub; check HF_ENDPOINT") from None
    if isinstance(info, dict) and info.get("gated"):
        client.get(f"{url}/auth-check", _MAX_RESPONSE_BYTES)
    return True
