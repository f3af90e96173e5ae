"""Local Highwater clusters with faults, for tests of programs that use Kafka."""

from .cluster import Cluster
from .errors import HighwaterError
from .lab import Lab, RequestFault, Target
from .results import ActiveFault, Applied, Finding, Node, Record, Verdict

__all__ = [
    "ActiveFault",
    "Applied",
    "Cluster",
    "Finding",
    "HighwaterError",
    "Lab",
    "Node",
    "Record",
    "RequestFault",
    "Target",
    "Verdict",
]
