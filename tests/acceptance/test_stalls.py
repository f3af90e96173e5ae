"""What the brokers tell clients around a death. `bench_felt.py stalls` measures how long the clients wait."""

from cluster import CONTROLLER, until
from schema import ask
from wire import Error, fetch_request, fetch_response


def listed(node, topic):
    return {broker.node_id for broker in ask(node, "Metadata", 13, topics=[{"name": topic}]).brokers}


def test_a_death_ends_the_wait_of_an_idle_fetch_at_another_broker(launch):
    cluster = launch(split=True)
    topic = cluster.topic([(2, 1)])
    cluster.write(topic, [b"broker 1 and broker 2 are connected"])
    other = cluster.topic([(1, 2)])
    cluster.write(other, [b"in both directions"])
    with cluster[2].connect(60) as connection:
        connection.send(1, 11, fetch_request(topic, 0, 1, wait_ms=600_000))
        cluster[1].kill()
        fetched = fetch_response(connection.receive())
    assert (fetched.error, fetched.records) == (Error.NONE, [])


def test_metadata_is_answered_when_no_controller_replaces_the_dead_leader(launch):
    cluster = launch(split=True)
    topic = cluster.topic()
    cluster.write(topic, [b"replicated"])
    cluster[CONTROLLER].pause()
    cluster[1].kill()
    with cluster[2].connect(60) as connection:
        assert connection.metadata(topic)[2][0].leader == 1
    cluster[CONTROLLER].resume()
    cluster.await_state(topic, lambda p: p.leader == 2, via=2)


def test_a_dead_broker_leaves_describe_cluster_with_its_leaderships_and_then_metadata(launch):
    cluster = launch()
    topic = cluster.topic()
    cluster.write(topic, [b"replicated"])
    cluster[1].kill()
    cluster.await_state(topic, lambda p: p.leader in (2, 3), via=2)
    assert {broker.broker_id for broker in ask(cluster[2], "DescribeCluster", 1, endpoint_type=1).brokers} == {2, 3}
    assert cluster.metadata(topic, via=2)[0] == {2, 3}
    until(lambda: listed(cluster[2], topic) == {2, 3})
