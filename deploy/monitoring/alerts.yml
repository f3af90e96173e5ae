# Every node reports the same cluster-wide figures, so the rules take the highest and never the sum.
groups:
  - name: highwater
    rules:
      - alert: HighwaterNodeDown
        expr: up{job="highwater"} == 0
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: HighwaterNoActiveController
        expr: (max(highwater_active_controller) or vector(0)) == 0
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: "No controller is active, so no leader can be replaced"

      - alert: HighwaterOfflinePartitions
        expr: max(highwater_offline_partitions) > 0
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions have no leader; `highwater explain` says what they wait for"

      - alert: HighwaterUnderMinIsr
        expr: max(highwater_under_min_isr_partitions) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions refuse acks=all writes"

      - alert: HighwaterUnderReplicated
        expr: max(highwater_under_replicated_partitions) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partitions have a replica outside the ISR"

      - alert: HighwaterDiskTrouble
        expr: max(highwater_faulty_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions have a replica on a full, failed, stalled or damaged disk"

      - alert: HighwaterSuspectDisk
        expr: max by (broker) (highwater_suspicions{kind="disk"}) > 0
        for: 15s
        labels: {severity: warning}
        annotations:
          summary: "Writes or fsyncs hang on broker {{ $labels.broker }}; `highwater cluster health` says which"

      - alert: HighwaterSuspectLink
        expr: max by (broker) (highwater_suspicions{kind="link"}) > 0
        for: 15s
        labels: {severity: warning}
        annotations:
          summary: "Broker {{ $labels.broker }} does not hear another node; `highwater cluster health` says which"

      - alert: HighwaterStalledBroker
        expr: max by (broker, kind) (highwater_suspicions{kind=~"metadata|runtime"}) > 0
        for: 15s
        labels: {severity: warning}
        annotations:
          summary: "Broker {{ $labels.broker }} sends heartbeats, but its {{ $labels.kind }} makes no progress"

      - alert: HighwaterUncleanElection
        expr: changes(max(highwater_elections_total{kind="unclean"})[15m:]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A leader was elected uncleanly; `highwater events` says what was lost"

      - alert: HighwaterGroupFallingBehind
        expr: max by (group) (highwater_group_lag_records > 10000 and deriv(highwater_group_lag_records[10m]) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The group {{ $labels.group }} reads more slowly than records arrive"
