"""Join the ranks' streams into communicators."""

from __future__ import annotations

from scalability_report.diagnosis.evidence import Evidence
from scalability_report.diagnosis.topology import Communicator, Layout, Topology


def find_topology(evidence: Evidence, layout: Layout | None = None) -> Topology:
    keyed: dict[str, dict[int, int]] = {}
    for index, stream in enumerate(evidence.streams):
        if stream.key is not None:
            keyed.setdefault(stream.key, {})[stream.rank] = index
    communicators = []
    for key, streams in keyed.items():
        views = [evidence.streams[index] for index in streams.values()]
        members = next((view.members for view in views if view.members), sorted(streams))
        communicators.append(Communicator(views[0].description or key, members, streams))
    highest = max([*evidence.ranks, *(max(c.members) for c in communicators)])
    world_size = max(evidence.world_size or 0, layout.world_size if layout else 0, highest + 1)
    return Topology(evidence, communicators, layout, world_size, {})
