"""When each loaded engine was last used, and whether it may be evicted now."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from enginesmith.catalog.records import BuildRecord
from enginesmith.core.devices import Resident
from enginesmith.supervisor.capacity import device_of
from enginesmith.supervisor.groups import Groups
from enginesmith.supervisor.runner_process import Replica

# A new engine cannot be evicted until those who waited for it have had time to use it.
_SETTLING_SECONDS = 1.0


class Residency:
    def __init__(self, last_request: Callable[[BuildRecord], float]) -> None:
        self._last_request = last_request
        # By build: the loaded pipelines that use it.
        self._users: dict[str, list[Replica]] = {}
        # The builds of the group that is being loaded. They wait for each other.
        self.gathering: set[str] = set()

    def note_users(self, loaded: Iterable[Replica], groups: Groups) -> None:
        self._users = {}
        for replica in loaded:
            for member in groups.members(replica.build):
                self._users.setdefault(member.id, []).append(replica)

    def is_used_by_pipeline(self, build: BuildRecord) -> bool:
        return build.id in self._users

    def last_used(self, replica: Replica) -> float:
        """Tells when an engine was last used, by itself or through a pipeline."""
        if replica.build.id in self.gathering:
            return time.time()
        return max(
            max(one.ready_since or time.time(), self._last_request(one.build))
            for one in self._with_users(replica)
        )

    def has_settled(self, replica: Replica) -> bool:
        return replica.build.id not in self.gathering and all(
            one.ready_since is not None and time.time() - one.ready_since > _SETTLING_SECONDS
            for one in self._with_users(replica)
        )

    def residents(
        self, loaded: Mapping[str, Sequence[Replica]], kept: Collection[str], eventually: bool
    ) -> dict[int, list[Resident[Replica]]]:
        """Lists the engines by device. With `eventually`, unsettled ones count as evictable."""
        residents = defaultdict(list)
        for build_id, replicas in loaded.items():
            for index, replica in enumerate(replicas):
                # Further replicas make room first, even those of a build that is kept.
                is_spare = index > 0 or build_id not in kept
                evictable = is_spare and (eventually or self.has_settled(replica))
                used = 0.0 if index else self.last_used(replica)
                resident = Resident(replica, replica.memory_bytes, used, evictable)
                residents[device_of(replica.runner.gpu)].append(resident)
        return residents

    def _with_users(self, replica: Replica) -> tuple[Replica, ...]:
        return replica, *self._users.get(replica.build.id, ())
