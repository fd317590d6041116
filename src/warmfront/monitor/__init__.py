"""The dashboard, the metrics and the alerts, all computed from the ledger and away from the request path.

A gateway has one `Monitor` (`core`), whatever its number of workers, and they reach it through a `link`.

    ledger ─ following ─ reader ─┬─► tally, recent ─► dashboard, call_page
                                 ├─► counters ──────► metrics
                                 └─► watch ─────────► incidents ─► announcer
"""
