# promtool test rules alerts-test.yaml
rule_files: [alerts.yaml]
tests:
  - name: an idle connector with one standing by pages nobody, and a stuck or vanished one does
    input_series:
      - {series: 'walferry_state{connector="quiet", instance="a", state="idle"}', values: 1x30}
      - {series: 'walferry_state{connector="quiet", instance="b", state="idle"}', values: 0x30}
      - {series: 'walferry_state{connector="quiet", instance="b", state="standing_by"}', values: 1x30}
      - {series: 'walferry_state{connector="stuck", state="streaming"}', values: 1x5 0x25}
      - {series: 'walferry_state{connector="gone", state="streaming"}', values: 1x5 stale}
    promql_expr_test:
      - expr: sum by (alertname, connector) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="WalferryNotStreaming", connector="stuck"}', value: 1}
          - {labels: '{alertname="WalferryGone", connector="gone"}', value: 1}
