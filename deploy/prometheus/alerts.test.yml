# promtool test rules alerts.test.yml
#
# Each fault begins in the tenth minute. Its alert is quiet a minute before its `for` ends, and then fires.
rule_files:
  - alerts.yml

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="consign"}', values: 1x9 0x30 }
    alert_rule_test:
      - { alertname: ConsignDown, eval_time: 11m }
      - alertname: ConsignDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical, job: consign }
            exp_annotations:
              summary: The gateway cannot be scraped, or is not among the targets.

  # The target is gone altogether.
  - interval: 1m
    alert_rule_test:
      - alertname: ConsignDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, job: consign }
            exp_annotations:
              summary: The gateway cannot be scraped, or is not among the targets.

  - interval: 1m
    input_series:
      - { series: 'consign_broker_ready{broker="default"}', values: 1x9 0x30 }
      - { series: 'consign_broker_alarm{broker="default"}', values: 0x40 }
    alert_rule_test:
      - { alertname: ConsignBrokerNotReady, eval_time: 11m }
      - alertname: ConsignBrokerNotReady
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical, broker: default }
            exp_annotations:
              summary: A link is down or the topology differs from the config; /v1/status says which.

  - interval: 1m
    input_series:
      - { series: 'consign_broker_alarm{broker="default"}', values: 0x9 1x30 }
      - { series: 'consign_broker_ready{broker="default"}', values: 1x9 0x30 }
    alert_rule_test:
      - { alertname: ConsignBrokerAlarm, eval_time: 11m }
      - { alertname: ConsignBrokerNotReady, eval_time: 12m }
      - alertname: ConsignBrokerAlarm
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical, broker: default }
            exp_annotations:
              summary: The broker is short of memory or disk. Publishes wait in the journal.

  - interval: 1m
    input_series:
      - { series: 'consign_backlog_age_seconds', values: 300x9 301x30 }
    alert_rule_test:
      - { alertname: ConsignBacklogOld, eval_time: 11m }
      - alertname: ConsignBacklogOld
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A message has been pending for over five minutes.

  - interval: 1m
    input_series:
      - { series: 'consign_parked_messages{broker="default"}', values: 0x9 1x30 }
    alert_rule_test:
      - { alertname: ConsignMessagesParked, eval_time: 10m }
      - alertname: ConsignMessagesParked
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, broker: default }
            exp_annotations:
              summary: Messages are parked. Mend the cause in last_error and retry them.

  - interval: 1m
    input_series:
      - { series: 'consign_overdue_messages{broker="default"}', values: 0x9 1x30 }
    alert_rule_test:
      - { alertname: ConsignMessagesOverdue, eval_time: 10m }
      - alertname: ConsignMessagesOverdue
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, broker: default }
            exp_annotations:
              summary: Tracked messages were not acked in time. Retry or cancel them.

  - interval: 1m
    input_series:
      - { series: 'consign_queue_dead_messages{broker="default", queue="orders"}', values: 0x9 1x30 }
    alert_rule_test:
      - { alertname: ConsignDeadLetters, eval_time: 14m }
      - alertname: ConsignDeadLetters
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, broker: default, queue: orders }
            exp_annotations:
              summary: A queue has dead letters. Redrive or discard them.

  - interval: 1m
    input_series:
      - { series: 'consign_queue_ready_messages{broker="default", queue="orders"}', values: 0x9 7x30 }
      - { series: 'consign_acks_total{broker="default", queue="orders"}', values: 3x40 }
      - { series: 'consign_queue_ready_messages{broker="default", queue="busy"}', values: 7x40 }
      - { series: 'consign_acks_total{broker="default", queue="busy"}', values: 0+1x40 }
      - { series: 'consign_queue_ready_messages{broker="default", queue="busy", instance="b"}', values: 7x40 }
      - { series: 'consign_acks_total{broker="default", queue="busy", instance="b"}', values: 0x40 }
    alert_rule_test:
      - { alertname: ConsignQueueStalled, eval_time: 24m }
      - alertname: ConsignQueueStalled
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, broker: default, queue: orders }
            exp_annotations:
              summary: A queue has messages, and none is acked through any replica.

  - interval: 1m
    input_series:
      - { series: 'consign_journal_bytes', values: 80x9 81x30 }
      - { series: 'consign_journal_limit_bytes', values: 100x40 }
    alert_rule_test:
      - { alertname: ConsignJournalFilling, eval_time: 11m }
      - alertname: ConsignJournalFilling
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: The journal is near journal.max_size, where publishes are refused.

  - interval: 1m
    input_series:
      - { series: 'consign_spare_bytes', values: 80x9 81x30 }
      - { series: 'consign_spare_limit_bytes', values: 100x40 }
    alert_rule_test:
      - { alertname: ConsignSparesFilling, eval_time: 11m }
      - alertname: ConsignSparesFilling
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Tracked messages are near journal.spare_size, where more are refused.

  - interval: 1m
    input_series:
      - { series: 'consign_scheduled_bytes', values: 80x9 81x30 }
      - { series: 'consign_scheduled_limit_bytes', values: 100x40 }
    alert_rule_test:
      - { alertname: ConsignScheduledFilling, eval_time: 11m }
      - alertname: ConsignScheduledFilling
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Scheduled messages are near journal.scheduled_size, where more are refused.

  - interval: 1m
    input_series:
      - { series: 'consign_disk_free_bytes', values: 200x9 199x30 }
      - { series: 'consign_disk_floor_bytes', values: 100x40 }
    alert_rule_test:
      - { alertname: ConsignDiskLow, eval_time: 11m }
      - alertname: ConsignDiskLow
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: The volume is near journal.min_free, where publishes are refused.

  - interval: 1m
    input_series:
      - { series: 'consign_idempotency_keys', values: 80x9 81x30 }
      - { series: 'consign_idempotency_keys_limit', values: 100x40 }
    alert_rule_test:
      - { alertname: ConsignKeysFilling, eval_time: 14m }
      - alertname: ConsignKeysFilling
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Idempotency keys are near limits.keys. Raise it, or shorten publish.key_window.

  - interval: 1m
    input_series:
      - { series: 'consign_journal_flush_seconds_bucket{le="0.256"}', values: 0+10x9 90x30 }
      - { series: 'consign_journal_flush_seconds_bucket{le="1.024"}', values: 0+10x40 }
      - { series: 'consign_journal_flush_seconds_bucket{le="+Inf"}', values: 0+10x40 }
    alert_rule_test:
      - { alertname: ConsignJournalSlow, eval_time: 19m }
      - alertname: ConsignJournalSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Over one journal sync in a hundred takes half a second. Look at the disk.

  - interval: 1m
    input_series:
      - { series: 'consign_errors_total{code="overloaded"}', values: 0x9 1+1x30 }
      - { series: 'consign_errors_total{code="invalid-request"}', values: 0+9x40 }
    alert_rule_test:
      - { alertname: ConsignShedding, eval_time: 14m }
      - alertname: ConsignShedding
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, code: overloaded }
            exp_annotations:
              summary: Requests keep being refused at a limit, or at a token's share of one.

  - interval: 1m
    input_series:
      - { series: 'consign_config_reloads_total{outcome="failed"}', values: 0x9 1x30 }
      - { series: 'consign_config_reloads_total{outcome="ok"}', values: 0+1x40 }
    alert_rule_test:
      - { alertname: ConsignReloadFailed, eval_time: 10m }
      - alertname: ConsignReloadFailed
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, outcome: failed }
            exp_annotations:
              summary: A reload failed and the old settings stay. Mend the file before the next restart.

  - interval: 1m
    input_series:
      - { series: 'consign_peer_up{peer="b"}', values: 1x9 0x30 }
      - { series: 'consign_peer_up{peer="c"}', values: 1x9 0 0 1x28 }
    alert_rule_test:
      - { alertname: ConsignPeerDown, eval_time: 14m }
      - alertname: ConsignPeerDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, peer: b }
            exp_annotations:
              summary: A replica does not answer.

  - interval: 1m
    input_series:
      - { series: 'consign_away_messages{peer="b", instance="1"}', values: 7x30 }
      - { series: 'consign_away_messages{peer="b", instance="2"}', values: 7x30 }
      - { series: 'consign_log_caught_up{broker="behind"}', values: 0x30 }
      - { series: 'consign_broker_ready{broker="behind"}', values: 1x30 }
      - { series: 'consign_log_caught_up{broker="down"}', values: 0x30 }
      - { series: 'consign_broker_ready{broker="down"}', values: 0x30 }
    alert_rule_test:
      - { alertname: ConsignReplicaAway, eval_time: 4m }
      - alertname: ConsignReplicaAway
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, peer: b }
            exp_annotations:
              summary: A replica is away with messages. Start it, import its journal, or forget it.
      - { alertname: ConsignLogBehind, eval_time: 4m }
      - alertname: ConsignLogBehind
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, broker: behind }
            exp_annotations:
              summary: The gateway has not caught up with the shared log, so it forwards no delayed messages.

  - interval: 1m
    input_series:
      - { series: 'consign_queue_oldest_age_seconds{broker="b", queue="slow", instance="1"}', values: 0+60x70 }
      - { series: 'consign_queue_oldest_age_seconds{broker="b", queue="slow", instance="2"}', values: 0+60x70 }
      - { series: 'consign_queue_paused{broker="b", queue="slow", instance="1"}', values: 0x70 }
      - { series: 'consign_queue_oldest_age_seconds{broker="b", queue="moving", instance="1"}', values: 0+60x70 }
      - { series: 'consign_queue_oldest_age_seconds{broker="b", queue="moving", instance="2"}', values: 3x70 }
      - { series: 'consign_queue_oldest_age_seconds{broker="b", queue="failed", instance="1"}', values: 0+60x70 }
      - { series: 'consign_queue_ready_messages{broker="b", queue="failed", instance="1"}', values: 4x70 }
      - { series: 'consign_queue_dead_messages{broker="b", queue="failed", instance="1"}', values: 4x70 }
      - { series: 'consign_queue_oldest_age_seconds{broker="b", queue="paused", instance="1"}', values: 0+60x70 }
      - { series: 'consign_queue_ready_messages{broker="b", queue="paused", instance="1"}', values: 9x70 }
      - { series: 'consign_acks_total{broker="b", queue="paused", instance="1"}', values: 5x70 }
      - { series: 'consign_queue_paused{broker="b", queue="paused", instance="1"}', values: 1x70 }
      - { series: 'consign_group_blocked_seconds{broker="b", queue="ledger", instance="1"}', values: 0+60x70 }
      - { series: 'consign_group_blocked_seconds{broker="b", queue="moving", instance="1"}', values: 30x70 }
    alert_rule_test:
      - { alertname: ConsignGroupBlocked, eval_time: 16m }
      - alertname: ConsignGroupBlocked
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, broker: b, queue: ledger }
            exp_annotations:
              summary: A group's first message has been failing for 15 minutes, and holds up the rest. Retry or reject it.
      - { alertname: ConsignMessagesOld, eval_time: 20m }
      - alertname: ConsignMessagesOld
        eval_time: 21m
        exp_alerts:
          - exp_labels: { severity: warning, broker: b, queue: slow }
            exp_annotations:
              summary: A ready message may have waited over 15 minutes. Add consumers, or see why they have stopped.
      - { alertname: ConsignQueueStalled, eval_time: 59m }
      - { alertname: ConsignQueuePaused, eval_time: 59m }
      - alertname: ConsignQueuePaused
        eval_time: 60m
        exp_alerts:
          - exp_labels: { severity: warning, broker: b, queue: paused }
            exp_annotations:
              summary: A queue has been paused for an hour. Ask who paused it whether it can be resumed.

  - interval: 1m
    input_series:
      - { series: 'consign_push_failing{broker="b", queue="down", instance="1"}', values: 1x9 }
      - { series: 'consign_push_failing{broker="b", queue="back", instance="1"}', values: 1x3 0x5 }
      - { series: 'consign_schedules_stopped{broker="b", instance="1"}', values: 0x3 2x5 }
    alert_rule_test:
      - { alertname: ConsignPushFailing, eval_time: 4m }
      - alertname: ConsignPushFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, broker: b, queue: down }
            exp_annotations:
              summary: A queue's endpoint has taken nothing for five minutes. Its messages wait.
      - { alertname: ConsignScheduleStopped, eval_time: 4m }
      - alertname: ConsignScheduleStopped
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, broker: b }
            exp_annotations:
              summary: A schedule cannot publish. List the schedules to see why.
