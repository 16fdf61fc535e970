"""Runs a script in two processes, and lets Fleet's parallel layers work on gloo."""

import os
import socket
import subprocess
import sys
import zlib  # noqa: F401  Before Paddle 2.6.2, whose own zlib would crash `numpy.random`.
from pathlib import Path

import paddle
from paddle import distributed
from paddle.autograd import PyLayer


def free_addresses(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    addresses = ["{}:{}".format(*each.getsockname()) for each in sockets]
    for each in sockets:
        each.close()
    return addresses


def run_in_two_processes(script, folder):
    addresses, workers = free_addresses(2), []
    environment = os.environ | {
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(addresses),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
        "no_proxy": "127.0.0.1",
    }
    try:
        for rank, address in enumerate(addresses):
            own = {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": address}
            workers.append(
                subprocess.Popen([sys.executable, script], cwd=folder, env=environment | own)
            )
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def _same(x):
    return x.clone()


def _summed(x):
    x = x.clone()
    distributed.all_reduce(x)
    return x


def _own_part(x, axis):
    return x.chunk(2, axis)[distributed.get_rank()].contiguous().clone()


def _gathered(x, axis):
    parts = [x if rank == distributed.get_rank() else paddle.zeros_like(x) for rank in range(2)]
    return _summed(paddle.concat(parts, axis))


def _collective(forward, backward):
    class Collective(PyLayer):
        @staticmethod
        def forward(context, x):
            return forward(x)

        @staticmethod
        def backward(context, gradient):
            return backward(gradient)

    return lambda x, *args, **kwargs: Collective.apply(x)


def start_tensor_parallelism():
    """Fleet's collectives need NCCL, so we put the same ones in their place, made of all_reduce."""
    from paddle.distributed import fleet
    from paddle.distributed.fleet.layers.mpu import mp_ops
    from paddle.distributed.fleet.utils import sequence_parallel_utils

    paddle.set_device("cpu")
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2, "pp_degree": 1}
    fleet.init(is_collective=True, strategy=strategy)
    for module in (mp_ops, distributed.collective):
        module._c_identity = _collective(_same, _summed)
        module._mp_allreduce = _collective(_summed, _same)
        module._c_concat = _collective(lambda x: _gathered(x, -1), lambda x: _own_part(x, -1))
        module._c_split = _collective(lambda x: _own_part(x, -1), lambda x: _gathered(x, -1))
    sequence_parallel_utils.all_gather = lambda x: _gathered(x, 0)
    sequence_parallel_utils.reduce_scatter = lambda x: _own_part(_summed(x), 0)
    return distributed.get_rank()
