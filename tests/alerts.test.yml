# For `promtool test rules`: each alert fires for the instance named bad, and not for the one named good.
rule_files: [../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="hisparse", instance="bad"}', values: 0x30}
      - {series: 'up{job="hisparse", instance="good"}', values: 1x30}
      - {series: 'hisparse_wrong_rows_total{instance="bad"}', values: 0x5 1x25}
      - {series: 'hisparse_wrong_rows_total{instance="good"}', values: 0x30}
      - {series: 'hisparse_requests_running{instance="bad"}', values: 2x30}
      - {series: 'hisparse_requests_running{instance="good"}', values: 2x30}
      - {series: 'hisparse_steps_total{instance="bad", kind="decode"}', values: 9x30}
      - {series: 'hisparse_steps_total{instance="good", kind="decode"}', values: 0+9x30}
      - {series: 'hisparse_steps_total{instance="good", kind="prefill"}', values: 9x30}
      - {series: 'hisparse_transfer_failures_total{instance="bad", fault="timeout"}', values: 0+1x30}
      - {series: 'hisparse_transfer_failures_total{instance="good", fault="timeout"}', values: 7x30}
      - {series: 'hisparse_transfer_failures_total{instance="good", fault="cancelled"}', values: 0+1x30}
      - {series: 'hisparse_admission_blocked{instance="bad", pool="host"}', values: 1x30}
      - {series: 'hisparse_admission_blocked{instance="good", pool="host"}', values: 0x28 1 1}
      - {series: 'hisparse_step_seconds_total{instance="bad", kind="decode"}', values: 0+60x30}
      - {series: 'hisparse_step_seconds_total{instance="good", kind="decode"}', values: 0+60x30}
      - {series: 'hisparse_fetch_wait_seconds_total{instance="bad"}', values: 0+30x30}
      - {series: 'hisparse_fetch_wait_seconds_total{instance="good"}', values: 0+6x30}
      - {series: 'hisparse_cache_misses_total{instance="bad", layer="2"}', values: 0+40x30}
      - {series: 'hisparse_cache_misses_total{instance="good", layer="2"}', values: 0+10x30}
      - {series: 'hisparse_cache_hits_total{instance="bad", layer="2"}', values: 0+60x30}
      - {series: 'hisparse_cache_hits_total{instance="good", layer="2"}', values: 0+90x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="HisparseWorkerDown", instance="bad"}', value: 1}
          - {labels: '{alertname="HisparseWrongRows", instance="bad"}', value: 1}
          - {labels: '{alertname="HisparseEngineStuck", instance="bad"}', value: 1}
          - {labels: '{alertname="HisparseTransfersFailing", instance="bad"}', value: 1}
          - {labels: '{alertname="HisparseAdmissionBlocked", instance="bad"}', value: 1}
          - {labels: '{alertname="HisparseFetchBound", instance="bad"}', value: 1}
          - {labels: '{alertname="HisparseHotBuffersThrashing", instance="bad"}', value: 1}
