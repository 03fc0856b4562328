"""An exporter and an importer in this process."""

from hisparse import TransferSettings
from hisparse.cache import shipping
from hisparse.transport.exporter import Exporter
from hisparse.transport.importer import Importer


class Link:
    def __init__(self, device, path="staged", **options):
        settings = TransferSettings(chunk_bytes=1 << 15, slots=2, path=path, **options)
        self.exporter, self.importer = Exporter(settings, {}, device), Importer(settings, {}, device)

    def offer(self, cache, request):
        return self.exporter.offer(shipping.parts(cache, cache.save(request)))

    def ship(self, sender, request, receiver):
        """The snapshot that arrived."""
        ticket, blank = self.offer(sender, request), shipping.blank(receiver, sender.length(request))
        self.importer.pull(ticket, blank.targets).wait()
        return blank.snapshot

    def close(self):
        self.importer.close(), self.exporter.close()
