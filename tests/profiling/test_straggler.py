"""Megatron's interface in one process, and the comparison of synthetic ranks."""

import argparse
import http.client
import socket

import pytest
from pytest import approx

from scalability_profiling import StragglerDetector
from scalability_profiling.straggler import add_straggler_args, configure_from_args, sections
from scalability_profiling.straggler.report import RankInterval, compare


@pytest.fixture
def detector(clock, monkeypatch):
    monkeypatch.setattr(sections, "perf_counter_ns", lambda: clock.now_ns)
    yield StragglerDetector()
    StragglerDetector().close()


def request(port, path="/", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    connection.request("GET", path, headers=headers)
    return connection.getresponse().status


def interval(step_ms, best_ms=None, **values):
    values = {"Rtt": step_ms, "Etpt": 1000 / step_ms, **values}
    return RankInterval("node", {"step": step_ms}, {"step": best_ms or step_ms}, values)


def test_the_report_line_is_megatrons(detector, clock, caplog):
    detector.configure(1, 0, port=None, enabled=True)
    assert StragglerDetector().enabled
    assert detector.report(1e12, 4)
    assert "MnRtt/Rnk: n/a" in caplog.text
    for _ in range(4):
        with detector(bdata=True):
            clock.sleep(0.01)
        with detector, detector.section("attention"):
            clock.sleep(0.2)
    detector.report(4 * 6e12, 4)
    line = caplog.messages[-1]
    assert "] | MnRtt/Rnk: 200.00ms/0 | MxRtt/Rnk: 200.00ms/0 | MnPwr/Rnk: n/a | " in line
    assert line.endswith("MxDRtt/Rnk: 10.00ms/0 | MnEtpt/Rnk: 10.00TF/0 | MxEtpt/Rnk: 10.00TF/0")
    with detector.section("attention"):
        clock.sleep(0.4)
    detector.report(0, 1)
    assert detector.last_report.individual_scores["attention"] == {0: approx(0.5)}
    detector.start()
    clock.sleep(1)
    detector.stop()
    assert detector.elapsed() == (1000, 0, None, None, None, None)


def test_the_slow_tp_group_and_its_throttled_gpu_are_named():
    ranks = [interval(100 + rank, Clk=1980, Tmp=60) for rank in range(8)]
    assert compare(ranks, 1, 2).stragglers == []
    assert compare(ranks, 1, 2).tp_group is None
    ranks[4:6] = interval(200, Clk=1980, Tmp=58), interval(199, Clk=900, Tmp=88)
    report = compare(ranks, 2, 2)
    assert (report.stragglers, report.tp_group, report.suspect_rank) == ([4, 5], [4, 5], 5)
    assert report.relative_scores["step"][4] == 0.5
    assert report.lines[1] == "^^^^ Bottom 2 Ranks with lowest  Etpt(TF): 5.00/4, 5.03/5,"
    assert compare([interval(ms) for ms in (9, 9, 20, 20)], 1, 2).suspect_rank is None


def test_only_a_real_request_toggles_and_only_at_the_next_report(detector):
    parser = add_straggler_args(argparse.ArgumentParser())
    assert not configure_from_args(parser.parse_args([])).configured
    flags = "--log-straggler --disable-straggler-on-startup --straggler-ctrlr-port 0"
    configure_from_args(parser.parse_args(flags.split()))
    for noise in (b"", b"\x16\x03\x01\r\n", b"GET /\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", detector.port)) as connection:
            connection.sendall(noise)
    assert request(detector.port, "/favicon.ico") == 404
    assert request(detector.port, Origin="http://localhost") == 400
    detector.report(1, 1)
    assert (request(detector.port), detector.enabled) == (200, False)
    detector.report(1, 1)
    assert detector.enabled


def test_a_given_host_needs_a_token(detector, caplog):
    detector.configure(1, 0, port=0, host="127.0.0.1")
    assert (detector.port, "needs token" in caplog.text) == (None, True)
    detector.configure(1, 0, port=0, host="127.0.0.1", token="open")
    assert request(detector.port, Authorization="Bearer shut") == 401
    assert request(detector.port, Authorization="Bearer open") == 200


def test_a_busy_or_invalid_port_is_a_warning(detector, caplog):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for port in (busy.getsockname()[1], 70000, -1):
            detector.configure(1, 0, port=port, enabled=True)
            assert detector.report(1, 1)
    assert caplog.text.count("without a control port") == 3
