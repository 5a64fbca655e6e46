"""Caches in RPC servers on loopback."""

import signal
import socket

import models
import pytest
from harness import (
    HOST,
    Background,
    Server,
    double_of,
    free_port,
    largest_move,
    on_real_text,
    perplexity,
    reports,
    resident_mib,
    run,
    wait_for,
)

TURBO3 = "-ctk turbo3 -ctv turbo3"
PROMPT = [5 + i * i % 199 for i in range(8000)]


class RpcServer(Background):
    def __init__(self, *arguments, **options):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        super().__init__(f"ggml-rpc-server -t 1 -p {self.port}", *arguments, **options)

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def stock_client(*arguments, **options):
    return Server("--fit off", *arguments, program="env", **options)


@pytest.fixture(scope="module")
def local():
    return perplexity("llama-perplexity", *on_real_text(), TURBO3)[0]


def test_every_split_over_two_servers_matches_a_local_run(local):
    with (
        RpcServer(TURBO3) as first,
        RpcServer(TURBO3, "-d CUDA1", env=double_of("cuda") | {"TURBOQUANT_ENGINE": "cpu"}) as second,
    ):
        for split in ("1,0", "0,1", "1,1"):
            flags = f"--rpc {first.address},{second.address} -ts {split}"
            assert perplexity(*on_real_text(), flags, program=HOST / "bin/llama-perplexity")[0] == pytest.approx(
                local, rel=1e-4
            )
        assert [report.host for report in reports(first.log + second.log)] == ["CPU", "CPU", "CUDA1", "CUDA1"]


def test_our_client_packs_its_own_layers_and_says_so(local):
    with RpcServer(TURBO3) as server:
        estimate, log = perplexity("llama-perplexity", *on_real_text(), TURBO3, "-ngl 11 --rpc", server.address)
        assert estimate == pytest.approx(local, rel=1e-4)
        assert "only local layers are packed here" in log
        assert reports(log)[0].f16_mib == pytest.approx(2 * reports(server.log)[0].f16_mib, abs=0.2)


def test_a_server_survives_writing_to_a_client_that_is_gone():
    with RpcServer(TURBO3) as server:
        server.process.send_signal(signal.SIGPIPE)
        assert perplexity("llama-perplexity", *on_real_text(context=128), "--rpc", server.address, program="env")


def test_a_servers_memory_shows_the_saving_and_returns_when_a_client_leaves_or_is_killed(tmp_path):
    model = models.llama(tmp_path / "deep.gguf", layers=16, heads=4, kv_heads=4, width=32)

    def peak_and_floor(server, ending):
        with stock_client("-c 8192 -np 1 -ub 64 --cache-ram 0 --rpc", server.address, model=model) as client:
            client.complete(PROMPT, 1)
            peak = resident_mib(server.process.pid)
            closed = server.log.count("connection closed")
            client.process.send_signal(ending)
        wait_for(lambda: server.log.count("connection closed") > closed)
        wait_for(lambda: resident_mib(server.process.pid) < floor + 12, seconds=20)
        return peak

    with RpcServer(TURBO3, env={"TURBOQUANT_SEQUENCES": 1}) as server:
        floor = resident_mib(server.process.pid)
        peaks = [peak_and_floor(server, ending) for ending in (signal.SIGINT, signal.SIGKILL)]
        report = reports(server.log)[0]
    assert 0.9 * report.mib < max(peaks) - floor < report.mib + 30 < report.f16_mib / 2


@pytest.mark.parametrize("variables", [{}, double_of("cuda")])
def test_a_slot_is_restored_in_a_server_before_and_after_its_first_graph(tiny, tmp_path, variables):
    with RpcServer(TURBO3, env=variables) as server:
        flags = ["-c 1024 -np 1 --no-warmup --slot-save-path", tmp_path, "--rpc", server.address]
        with stock_client(*flags, model=tiny) as client:
            client.complete(PROMPT[:600], 1)
            client.call("/slots/0?action=save", {"filename": "slot"})
            before, _ = client.top(PROMPT[:610])
            client.complete(PROMPT[1:300], 1)
            client.call("/slots/0?action=restore", {"filename": "slot"})
            assert largest_move(before, client.top(PROMPT[:610])[0]) < 0.02
        with stock_client(*flags, model=tiny) as client:
            client.call("/slots/0?action=restore", {"filename": "slot"})
            after, evaluated = client.top(PROMPT[:610])
        assert evaluated < 20
        assert largest_move(before, after) < 0.2


def test_a_server_that_dies_ends_its_client(tiny):
    with RpcServer() as server:
        flags = "llama-completion -no-cnv -p hello -c 200000 -ub 16 --ignore-eos -n -1 --rpc"
        with Background(flags, server.address, "-m", tiny) as client:
            wait_for(lambda: reports(server.log))
            server.process.kill()
            assert client.process.wait(60) != 0


def test_what_a_server_cannot_pack_is_said_there_or_refused(tiny):
    assert "name a turbo type" in run("ggml-rpc-server -ctk q8_0", status=2).stderr
    assert "no device at --rpc" in run(f"llama-server --rpc 127.0.0.1:{free_port()} -m", tiny, status=1).stderr
    with RpcServer() as server, stock_client("-c 256 -ctk q8_0 --rpc", server.address, model=tiny) as client:
        client.complete("hello")
        assert "stay uncompressed" in server.log
