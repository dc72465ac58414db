# Alert rules for Prometheus: list this file under `rule_files`. docs/monitoring.md describes the metrics.
#
# Several processes may report the same figures from the database, so those are joined with max() or min().
# With more than one install, add the label that tells them apart to each `by`.
groups:
  - name: sendonce
    rules:
      - alert: SendonceEffectsInDoubt
        expr: max(sendonce_effects{state="in_doubt"}) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} effects may or may not have been sent"
          description: Nothing sends them again unasked. Settle them in the console, or with `sendonce resolve`.

      - alert: SendonceBacklogIsOld
        expr: >-
          max by (destination, kind) (sendonce_oldest_due_age_seconds) > 600
          unless max by (destination, kind) (sendonce_destination_paused) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "An effect for {{ $labels.destination }} has been due for {{ $value | humanizeDuration }}"
          description: "`sendonce status` says why each destination waits."

      - alert: SendonceDestinationDown
        expr: min by (destination, kind) (sendonce_destination_up{destination!="(own)"}) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.destination }} is down, hangs or fails every effect"
          description: Its backlog waits. `sendonce status` shows the provider's error, and `sendonce doctor` tries it.

      - alert: SendonceManyRefusals
        expr: >-
          sum by (destination, kind) (rate(sendonce_outcomes_total{outcome="refused"}[15m]))
          / sum by (destination, kind) (rate(sendonce_outcomes_total[15m])) > 0.1
          and sum by (destination, kind) (increase(sendonce_outcomes_total{outcome="refused"}[15m])) > 10
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the attempts at {{ $labels.destination }} are refused"
          description: "`sendonce list --state failed` gives the reasons."

      - alert: SendonceRoleMissing
        expr: max by (role) (sendonce_processes) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No {{ $labels.role }} is running"
          description: Nothing is sent, and nothing is lost. Start one.

      - alert: SendonceBrokerBlocked
        expr: max(sendonce_broker_blocked) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: RabbitMQ has a memory or disk alarm
          description: The backlog waits in Postgres until the alarm clears.

      - alert: SendonceNotReady
        expr: sendonce_ready == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} fails its {{ $labels.check }} check"
          description: Its /readyz says which server it waits for, and its log says why.

      - alert: SendonceHeld
        expr: max(sendonce_held) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} effects and turns are held, because the database may have lost commits"
          description: They wait until somebody runs `sendonce restored`.

      - alert: SendonceOldSnapshot
        expr: max(sendonce_oldest_snapshot_age_seconds) > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A transaction has been open for {{ $value | humanizeDuration }}"
          description: Vacuum cannot clean the queue meanwhile, which slows sending. Find it in pg_stat_activity.

      - alert: SendonceNoFigures
        expr: absent(sendonce_effects)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No sendonce process reports the database's figures
          description: Most of the other alerts are blind. Check the scrape targets, and Postgres.
