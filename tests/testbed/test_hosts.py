import socket
import subprocess
import sys

import psutil

from elastic_gpt.testbed.hosts import Network, partition
from elastic_gpt.waiting import wait_for

CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], sys.argv[2]), timeout=0.5)"


def reaches(host, server):
    command = [sys.executable, "-c", CONNECT, *map(str, server.getsockname())]
    return subprocess.run(host.command(command), capture_output=True).returncode == 0


def answers(host, other):
    """No server listens there, so an answer is a refusal."""
    command = [sys.executable, "-c", CONNECT, other.address, "9"]
    return b"ConnectionRefused" in subprocess.run(host.command(command), capture_output=True).stderr


def test_a_cut_silences_one_host_until_it_is_mended(network):
    first, second = network.add_host(), network.add_host()
    with socket.create_server((network.address, 0)) as server:
        wait_for(lambda: reaches(first, server), "the link to come up")
        first.cut()
        assert not reaches(first, server)
        wait_for(lambda: reaches(second, server), "the other host")
        first.mend()
        wait_for(lambda: reaches(first, server), "the mended link")


def test_the_sides_of_a_partition_stay_whole_and_one_can_lose_the_bridge(network):
    hosts = first, second, lone = [network.add_host() for _ in range(3)]
    with socket.create_server((network.address, 0)) as server:
        wait_for(lambda: answers(first, lone) and answers(lone, second), "the links to come up")
        partition([first, second], [lone])
        first.cut_from(network)
        assert not (answers(first, lone) or answers(lone, second) or reaches(first, server))
        wait_for(lambda: answers(first, second) and reaches(lone, server), "the links that stay")
        for host in hosts:
            host.mend()
        wait_for(lambda: answers(first, lone) and reaches(first, server), "the mended links")


def test_shaping_sets_the_rate(network):
    host = network.add_host()
    host.shape("100mbit")
    assert "rate 100Mbit" in subprocess.check_output(host.command(["tc", "qdisc"]), text=True)


def test_networks_do_not_collide_and_leave_nothing_behind(network):
    with Network() as other:
        host = other.add_host()
        assert other.address != network.address
    assert host.name not in subprocess.check_output(["ip", "netns"], text=True)
    addresses = [entry.address for each in psutil.net_if_addrs().values() for entry in each]
    assert other.address not in addresses
