"""Say what the library was built for."""

import paddle_ext


def run() -> None:
    for name, value in {"version": paddle_ext.__version__, **paddle_ext.build_info()}.items():
        print(f"{name:12} {value}")
