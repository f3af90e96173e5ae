"""Every advertised version of each group API."""

import itertools

import pytest

import schema
from cluster import until
from messages import advertised, ask
from wire import NO_TOPICS, Error

NOT_COORDINATOR, NON_EMPTY_GROUP, GROUP_ID_NOT_FOUND = 16, 68, 69
_names = itertools.count()


class Group:
    """A new group, and a connection to its coordinator."""

    def __init__(self, cluster):
        self.id = f"group-{next(_names)}"
        self.coordinator, self.connection = cluster.at_coordinator(self.id)
        self.elsewhere = cluster[self.coordinator % 3 + 1]

    def ask(self, api, version, **values):
        return ask(self.connection, api, version, **values)

    def join(self, sync=True):
        _, _, self.member = self.connection.join(self.id)
        _, self.generation, _ = self.connection.join(self.id, self.member)
        self.identity = dict(group_id=self.id, generation_id=self.generation, member_id=self.member)
        assert not sync or self.connection.sync(self.id, self.generation, self.member) == Error.NONE


@pytest.fixture
def each(cluster):
    """Gives each version of an API a group of its own."""

    def versions(api):
        with cluster[1].connect() as connection:
            listed = advertised(connection, api)
        assert listed
        for version in listed:
            print(api, version)
            yield version, Group(cluster)

    return versions


def test_find_coordinator(cluster, each):
    for version, group in each("FindCoordinator"):
        response = group.ask("FindCoordinator", version, key=group.id, key_type=0, coordinator_keys=[group.id, "other"])
        found = response.coordinators[0] if version >= 4 else response
        assert (found.error_code, found.node_id, found.port) == (0, group.coordinator, cluster[group.coordinator].port)
        assert version < 4 or [item.key for item in response.coordinators] == [group.id, "other"]


def test_join_group(each):
    for version, group in each("JoinGroup"):
        fields = dict(group_id=group.id, rebalance_timeout_ms=10_000, protocol_type="consumer")
        fields |= dict(protocols=[dict(name="range", metadata=NO_TOPICS)], session_timeout_ms=10_000)
        assert group.ask("JoinGroup", version, **fields, member_id="made-up").error_code == Error.UNKNOWN_MEMBER_ID
        joined = group.ask("JoinGroup", version, **fields, member_id="")
        if version >= 4:
            assert joined.error_code == Error.MEMBER_ID_REQUIRED
            joined = group.ask("JoinGroup", version, **fields, member_id=joined.member_id)
        assert (joined.error_code, joined.generation_id, joined.protocol_name) == (0, 1, "range")
        assert [(member.member_id, member.metadata) for member in joined.members] == [(joined.leader, NO_TOPICS)]
        assert version < 7 or joined.protocol_type == "consumer"


def test_a_static_leader_that_comes_back_is_kept_from_assigning(each):
    for version, group in each("JoinGroup"):
        if version >= 5:
            _, generation, old = group.connection.join(group.id, instance="one")
            assert group.connection.sync(group.id, generation, old, "one") == Error.NONE
            fields = dict(group_id=group.id, member_id="", group_instance_id="one", protocol_type="consumer")
            fields |= dict(session_timeout_ms=10_000, rebalance_timeout_ms=10_000)
            joined = group.ask("JoinGroup", version, **fields, protocols=[dict(name="range", metadata=NO_TOPICS)])
            assert (joined.error_code, joined.generation_id) == (0, generation)
            assert (
                joined.skip_assignment and joined.leader == joined.member_id if version >= 9 else joined.leader == old
            )


def test_sync_group(each):
    for version, group in each("SyncGroup"):
        group.join(sync=False)
        fields = dict(assignments=[dict(member_id=group.member, assignment=NO_TOPICS)])
        fields |= dict(protocol_type="consumer", protocol_name="range")
        stale = group.ask("SyncGroup", version, **group.identity | dict(generation_id=9), **fields)
        assert stale.error_code == Error.ILLEGAL_GENERATION
        synced = group.ask("SyncGroup", version, **group.identity, **fields)
        assert (synced.error_code, synced.assignment) == (0, NO_TOPICS)
        assert version < 5 or (synced.protocol_type, synced.protocol_name) == ("consumer", "range")


def test_heartbeat(each):
    for version, group in each("Heartbeat"):
        group.join()
        assert group.ask("Heartbeat", version, **group.identity).error_code == Error.NONE
        with group.elsewhere.connect() as other:
            assert ask(other, "Heartbeat", version, **group.identity).error_code == NOT_COORDINATOR


def test_leave_group(each):
    for version, group in each("LeaveGroup"):
        group.join()
        for expected in Error.NONE, Error.UNKNOWN_MEMBER_ID:
            members = [dict(member_id=group.member, group_instance_id=None)]
            left = group.ask("LeaveGroup", version, group_id=group.id, member_id=group.member, members=members)
            if version >= 3:
                assert left.error_code == Error.NONE
                (left,) = left.members
            assert left.error_code == expected


def named(group, topic):
    """A topic by name and by id, since each version takes one of the two."""
    (found,) = schema.ask(group.elsewhere, "Metadata", 12, topics=[dict(name=topic)]).topics
    return dict(name=topic, topic_id=found.topic_id)


def commit(group, version, topic, partitions):
    offset = dict(committed_offset=42, committed_leader_epoch=0, committed_metadata="note")
    topics = [dict(named(group, topic), partitions=[offset | dict(partition_index=index) for index in partitions])]
    fields = dict(group_id=group.id, generation_id_or_member_epoch=-1, member_id="", retention_time_ms=-1)
    (topic,) = group.ask("OffsetCommit", version, **fields, topics=topics).topics
    return {partition.partition_index: partition.error_code for partition in topic.partitions}


def known_topic(cluster):
    topic = cluster.topic([(1, 2, 3)] * 2)
    for broker in cluster.brokers:
        cluster.await_state(topic, bool, via=broker)
    return topic


def test_offset_commit(cluster, each):
    topic = known_topic(cluster)
    for version, group in each("OffsetCommit"):
        assert commit(group, version, topic, [0, 7]) == {0: Error.NONE, 7: Error.UNKNOWN_TOPIC_OR_PARTITION}
        assert group.connection.committed(group.id, topic) == (Error.NONE, 42)


def test_offset_fetch(cluster, each):
    topic = known_topic(cluster)

    def fetch(connection, version, group, topics):
        groups = [dict(group_id=group.id, topics=topics and [each | named(group, topic) for each in topics])]
        response = ask(connection, "OffsetFetch", version, group_id=group.id, topics=topics, groups=groups)
        return response.groups[0] if version >= 8 else response

    def offsets(response):
        return {p.partition_index: (p.committed_offset, p.metadata) for p in response.topics[0].partitions}

    for version, group in each("OffsetFetch"):
        commit(group, 7, topic, [0])
        both = [dict(name=topic, partition_indexes=[0, 1])]
        assert offsets(fetch(group.connection, version, group, both)) == {0: (42, "note"), 1: (-1, "")}
        if version >= 2:
            everything = fetch(group.connection, version, group, None)
            assert offsets(everything) == {0: (42, "note")}
            assert version < 5 or everything.topics[0].partitions[0].committed_leader_epoch == 0
        with group.elsewhere.connect() as other:
            refused = fetch(other, version, group, both)
            assert (refused if version >= 2 else refused.topics[0].partitions[0]).error_code == NOT_COORDINATOR


def test_offset_delete(cluster, each):
    topic = known_topic(cluster)
    for version, group in each("OffsetDelete"):
        fields = dict(group_id=group.id, topics=[dict(name=topic, partitions=[dict(partition_index=0)])])
        assert group.ask("OffsetDelete", version, **fields).error_code == GROUP_ID_NOT_FOUND
        commit(group, 7, topic, [0, 1])
        assert group.ask("OffsetDelete", version, **fields).topics[0].partitions[0].error_code == Error.NONE
        assert [group.connection.committed(group.id, topic, index)[1] for index in (0, 1)] == [-1, 42]


def test_list_groups(each):
    for version, group in each("ListGroups"):
        group.join()

        def listed(**filters):
            def loaded():
                response = group.ask("ListGroups", version, **filters)
                return response.error_code == Error.NONE and response

            return [item for item in until(loaded).groups if item.group_id == group.id]

        (found,) = listed()
        assert found.protocol_type == "consumer"
        if version >= 4:
            assert found.group_state == "Stable"
            assert listed(states_filter=["stable"]) and not listed(states_filter=["Empty"])
        if version >= 5:
            assert found.group_type == "classic"
            assert listed(types_filter=["Classic"]) and not listed(types_filter=["Consumer"])


def test_describe_groups(each):
    for version, group in each("DescribeGroups"):
        (unknown,) = group.ask("DescribeGroups", version, groups=[group.id]).groups
        assert (unknown.error_code, unknown.group_state) == (GROUP_ID_NOT_FOUND if version >= 6 else 0, "Dead")
        group.join()
        (found,) = group.ask("DescribeGroups", version, groups=[group.id], include_authorized_operations=True).groups
        assert (found.group_state, found.protocol_type, found.protocol_data) == ("Stable", "consumer", "range")
        (member,) = found.members
        assert (member.member_id, member.client_id, member.client_host) == (group.member, "acceptance", "/127.0.0.1")
        assert (member.member_metadata, member.member_assignment) == (NO_TOPICS, NO_TOPICS)
        assert version < 3 or found.authorized_operations == {3, 6, 8}


def test_delete_groups(each):
    for version, group in each("DeleteGroups"):
        group.join()
        errors = [group.ask("DeleteGroups", version, groups_names=[group.id]).results[0].error_code]
        group.ask("LeaveGroup", 1, group_id=group.id, member_id=group.member)
        errors += [group.ask("DeleteGroups", version, groups_names=[group.id]).results[0].error_code for _ in range(2)]
        assert errors == [NON_EMPTY_GROUP, Error.NONE, GROUP_ID_NOT_FOUND]
