# Prometheus alert rules. HisparseWorkerDown expects the scrape job to be named hisparse.
groups:
  - name: hisparse
    rules:
      - alert: HisparseWorkerDown
        expr: up{job="hisparse"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: HisparseWrongRows
        expr: hisparse_wrong_rows_total > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has read rows that differ from their host copies."
          description: Restart the worker, check its memory for errors, and report the fault.

      - alert: HisparseEngineStuck
        expr: >-
          sum by (instance) (hisparse_requests_running) > 0
          and sum by (instance) (rate(hisparse_steps_total[2m])) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has running requests, but ends no step."

      - alert: HisparseTransfersFailing
        expr: >-
          sum by (instance, fault) (increase(hisparse_transfer_failures_total{fault!="cancelled"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Transfers fail on {{ $labels.instance }} ({{ $labels.fault }}), so their prefill is wasted."

      - alert: HisparseAdmissionBlocked
        expr: avg_over_time(hisparse_admission_blocked[5m]) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests on {{ $labels.instance }} wait for the {{ $labels.pool }} pool."
          description: Enlarge it with --gpu-gib, --host-gib or --max-requests, or add a worker.

      - alert: HisparseFetchBound
        expr: >-
          sum by (instance) (rate(hisparse_fetch_wait_seconds_total[5m]))
          / sum by (instance) (rate(hisparse_step_seconds_total[5m])) > 0.2
          and sum by (instance) (rate(hisparse_cache_misses_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} waits for rows in {{ $value | humanizePercentage }} of its step time."
          description: Raise --hot-rows or --gpu-gib, or lower --max-requests.

      - alert: HisparseHotBuffersThrashing
        expr: >-
          sum by (instance) (rate(hisparse_cache_misses_total[5m]))
          / (sum by (instance) (rate(hisparse_cache_misses_total[5m]))
          + sum by (instance) (rate(hisparse_cache_hits_total[5m]))) > 0.3
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Hot buffers on {{ $labels.instance }} miss {{ $value | humanizePercentage }} of spilled rows."
          description: Raise the hot rows.
