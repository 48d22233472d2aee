"""Serves a policy in openpi's protocol: msgpack maps over a WebSocket, and errors as text."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgpack
import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from runlore.errors import RunloreError
from runlore.train.world_action.acting import Policy
from runlore.train.world_action.episodes import STATE, TASK

_MOST_BYTES = 128 << 20


def serve_policy(model: Any, port: int, tell_address: Callable[[str], None]) -> None:
    # A web page sends an origin, and a robot does not.
    options: dict[str, Any] = {"origins": [None], "compression": None, "max_size": _MOST_BYTES}
    try:
        server = serve(partial(_episode, model), "127.0.0.1", port, ping_interval=None, **options)
    except OSError as error:
        raise RunloreError(f"--port {port}: {error.strerror}") from None
    with server:
        tell_address(f"ws://127.0.0.1:{server.socket.getsockname()[1]}")
        server.serve_forever()


def _episode(model: Any, connection: Any) -> None:
    policy, config = Policy(model), model.config
    keys = [*config.views, *[STATE] * bool(config.state_mean), *[TASK] * bool(config.cameras)]
    about = {"keys": keys, "action_horizon": config.actions_per_block, "action_dim": len(config.action_mean)}
    with suppress(ConnectionClosed):
        connection.send(msgpack.packb(about))
        for message in connection:
            try:
                actions = policy.plan(_unpacked(message))
            except RunloreError as error:
                connection.send(str(error))
            else:
                array = {b"data": actions.tobytes(), b"dtype": actions.dtype.str, b"shape": actions.shape}
                connection.send(msgpack.packb({"actions": {b"__ndarray__": True, **array}}))


def _unpacked(message: Any) -> Any:
    try:
        observation = msgpack.unpackb(message)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise RunloreError("the message is not msgpack") from None
    if not isinstance(observation, dict):
        return observation
    return {key: _value(key, value) for key, value in observation.items()}


def _value(key: Any, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    try:
        if b"__ndarray__" not in value:
            return value[b"data"] if b"__npgeneric__" in value else value
        # frombuffer refuses a dtype of objects.
        array = np.frombuffer(value[b"data"], value[b"dtype"]).reshape(value[b"shape"])
    except (ValueError, TypeError, KeyError, SyntaxError):
        raise RunloreError(f"{key!s:.80} is not a whole array of numbers") from None
    return array.item() if array.dtype.kind == "U" and array.size == 1 else array
