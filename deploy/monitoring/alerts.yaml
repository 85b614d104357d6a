groups:
  - name: walferry
    rules:
      - alert: WalferryNotStreaming
        expr: max by (connector) (walferry_state{state=~"streaming|idle"}) == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.connector }} is not streaming"
          description: "`walferry status` has the reason. The slot keeps WAL meanwhile."
      - alert: WalferryGone
        expr: max by (connector) (max_over_time(walferry_state[1d])) unless max by (connector) (walferry_state)
        for: 3m
        labels: {severity: page}
        annotations:
          summary: "No instance of {{ $labels.connector }} answers"
          description: "`walferry status` has its last word. Exit code 3 needs `walferry recover`."
      - alert: WalferryBlocksWrites
        expr: max by (connector, table) (walferry_table_problem{kind="blocks_writes"}) > 0
        for: 0m
        labels: {severity: page}
        annotations:
          summary: "Updates and deletes on {{ $labels.table }} fail while {{ $labels.connector }} publishes it"
          description: "It has no usable replica identity. `walferry status` names the process that keeps it published."
      - alert: WalferryTableHeld
        expr: max by (connector, table) (walferry_table_phase{phase="held"}) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.connector }} holds the changes of {{ $labels.table }}"
          description: "`walferry status` has the cause and the fix. The other tables flow, and nothing is lost."
      - alert: WalferryTableFailed
        expr: max by (connector, table) (walferry_table_problem{kind="failed"}) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.connector }} cannot read {{ $labels.table }}"
          description: "A backfill, a sweep or a sequence fails, and is tried again. `walferry status` has the fix."
      - alert: WalferryHeldNearLimit
        expr: max by (connector) (walferry_held_bytes) > 0.8 * min by (connector) (walferry_held_limit_bytes)
        for: 0m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.connector }} will stop when its held changes pass max_held_bytes"
          description: "End the hold or the pause that `walferry status --tables` shows, or raise the limit."
      - alert: WalferryConfigRejected
        expr: max by (connector) (walferry_config_rejected) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.connector }} runs on with its old config"
          description: "`walferry status` says why. A new mask is not in effect, and a restart may fail."
      - alert: WalferrySlotAtRisk
        expr: min by (connector) (walferry_slot_seconds_left) < 7200
          and max by (connector) (walferry_slot_retained_bytes) > min by (connector) (walferry_slot_headroom_bytes)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "The slot of {{ $labels.connector }} will be lost within two hours"
          description: "Raise max_slot_wal_keep_size, and end what holds the connector up."
      - alert: WalferryLagging
        expr: max by (connector) (walferry_lag_seconds) > 300
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.connector }} is over five minutes behind"
          description: "`walferry status` says whether it is catching up."
      - alert: WalferryDeadLetters
        expr: sum by (connector) (increase(walferry_dead_letters_total[15m])) > 0
          or sum by (connector) (walferry_dead_letters_total unless walferry_dead_letters_total offset 15m) > 0
        for: 0m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.connector }} has set rows aside"
          description: "Its dead-letters topic names them."
      - alert: WalferryWarning
        expr: max by (connector) (walferry_warnings) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.connector }} has a warning"
          description: "`walferry status` shows it, such as a table that does not flow or an old prepared transaction."
      - alert: WalferryFailoverNoLongerSafe
        expr: max by (connector) (walferry_failover_ready) == 0
          and max by (connector) (max_over_time(walferry_failover_ready[7d])) == 1
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.connector }} would no longer survive a failover"
          description: "`walferry status` lists what is missing."
