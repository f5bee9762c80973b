"""Tables, queries, the build queue and the blob store. Every call blocks."""

from enginesmith.catalog.blob_store import open_blob_store
from enginesmith.catalog.blobs import Blobs
from enginesmith.catalog.builds import Builds
from enginesmith.catalog.data_folder import database_file
from enginesmith.catalog.database import Database
from enginesmith.catalog.events import Events
from enginesmith.catalog.keys import Keys
from enginesmith.catalog.models import Models
from enginesmith.catalog.queue import Queue
from enginesmith.catalog.rechecks import Rechecks
from enginesmith.catalog.releases import Releases
from enginesmith.catalog.traffic import Traffic
from enginesmith.system.settings import Settings


class Catalog:
    def __init__(self, settings: Settings) -> None:
        settings.data_path.mkdir(parents=True, exist_ok=True)
        self.database = Database(settings.database_url or database_file(settings.data_path))
        self.blobs = Blobs(self.database, open_blob_store(settings), settings.blob_timeout_seconds)
        self.builds = Builds(self.database, settings.max_queued_builds)
        self.events = Events(self.database)
        self.keys = Keys(self.database, bool(settings.admin_keys))
        self.models = Models(self.database, self.builds)
        self.queue = Queue(self.database, settings.build_lease_seconds)
        self.rechecks = Rechecks(self.database)
        self.releases = Releases(self.database)
        self.traffic = Traffic(self.database)
