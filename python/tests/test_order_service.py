import sys
from pathlib import Path

from highwater import Cluster

SERVICE = Path(__file__).parents[2] / "examples/at_least_once.py"


def test_every_order_is_shipped_through_faults(highwater: Cluster) -> None:
    highwater.create_topic("shipments")
    highwater.produce("orders", {f"order-{n}": str(n) for n in range(100)})
    highwater.fail("produce", "NOT_ENOUGH_REPLICAS")
    highwater.lose_reply("produce")
    highwater.on("offset-commit", "kill leader:shipments/0")
    highwater.spawn(sys.executable, SERVICE)
    highwater.wait_for_group("shipping", "orders")
    assert len({shipment.key for shipment in highwater.consume("shipments")}) == 100
    highwater.assert_clean()
