"""What is raised when the machine lacks something."""

import importlib.util


class SetupError(RuntimeError):
    """Something must be installed or set before the ops can be built. The message says what."""


def require_paddle() -> None:
    if importlib.util.find_spec("paddle") is None:
        raise SetupError(
            "Paddle is not installed: run `pip install paddlepaddle==3.3.1`, "
            "or get a GPU build from https://www.paddlepaddle.org.cn/en/install/quick"
        )
