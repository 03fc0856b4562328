"""The offload itself, under every engine: a `Ledger` decides, and a `RowCache` moves rows."""
