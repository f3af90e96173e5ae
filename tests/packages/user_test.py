"""A test as a user of the wheel would write it. It runs in a container, with nothing else installed."""


def test_records_outlive_their_leader(highwater):
    highwater.produce("orders", ["before"])
    (killed,) = highwater.kill("leader:orders/0").nodes
    highwater.produce("orders", ["after"])
    assert highwater.node("leader:orders/0").id != killed
    assert [record.value for record in highwater.consume("orders")] == [b"before", b"after"]
