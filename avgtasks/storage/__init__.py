"""Where bytes come from and where they go: ranged, version-pinned reads and atomic writes."""
