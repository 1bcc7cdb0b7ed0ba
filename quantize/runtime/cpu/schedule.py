"""The order of a graph's nodes, for a session that follows it."""

import heapq
from collections.abc import Collection

import onnx_ir as ir

from rewrites.topology import reads


def run_early(graph: ir.Graph, urgent: Collection[ir.Node]) -> None:
    """Sort the graph so that each of these nodes comes as soon as its inputs allow. The rest keep their order."""
    nodes = list(graph)
    places = {node: (node not in urgent, index) for index, node in enumerate(nodes)}
    waiting: dict[ir.Node, int] = {}
    readers: dict[ir.Node, list[ir.Node]] = {node: [] for node in nodes}
    for node in nodes:
        sources = {source for value in reads(node) if value and (source := value.producer())}
        waiting[node] = len(sources)
        for source in sources:
            readers[source].append(node)
    ready = sorted(places[node] for node in nodes if not waiting[node])
    while ready:
        node = nodes[heapq.heappop(ready)[1]]
        graph.append(node)
        for reader in readers[node]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, places[reader])
