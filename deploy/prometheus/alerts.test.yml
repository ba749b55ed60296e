rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: the farm itself
    interval: 1m
    input_series:
      - {series: 'up{job="farm", instance="gone"}', values: 1 0x30}
      - {series: 'up{job="other", instance="other"}', values: 0x30}
      - {series: 'farm_status_timestamp_seconds{instance="frozen"}', values: 0x30}
      - {series: 'farm_status_timestamp_seconds{instance="well"}', values: 0+60x30}
      - {series: farm_inventory_valid, values: 1x5 0x30}
    alert_rule_test:
      - {alertname: FarmUnreachable, eval_time: 4m}
      - alertname: FarmUnreachable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: farm, instance: gone, severity: critical}
            exp_annotations: {summary: The farm at gone cannot be scraped. Read its log.}
      - alertname: FarmFrozen
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: frozen, severity: critical}
            exp_annotations: {summary: "The farm at frozen answers, but its state is old. Read its log."}
      - {alertname: FarmInventoryInvalid, eval_time: 10m}
      - alertname: FarmInventoryInvalid
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The inventory's latest edit was not applied. The status page says why.}

  - name: down or quarantined, but not rebooting or drained
    interval: 1m
    input_series:
      - {series: 'farm_device_up{device="dead"}', values: 0x10}
      - {series: 'farm_device_up{device="flaky"}', values: 1 0 1 0 1 0 1 0 1 0 1}
      - {series: 'farm_device_state{device="flaky", state="quarantined"}', values: 1x10}
      - {series: 'farm_device_up{device="rebooting"}', values: 1x7 0 0 0}
      - {series: 'farm_device_up{device="shelved"}', values: 0x10}
      - {series: 'farm_device_state{device="shelved", state="drained"}', values: 1x10}
    alert_rule_test:
      - alertname: FarmDeviceDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {device: dead, severity: warning}
            exp_annotations: {summary: dead is down or quarantined. Run `farm check -d dead`.}
          - exp_labels: {device: flaky, severity: warning}
            exp_annotations: {summary: flaky is down or quarantined. Run `farm check -d flaky`.}

  - name: throttled on and off, but not just once
    interval: 1m
    input_series:
      - {series: 'farm_device_throttled{device="pi"}', values: 0x10 1 0 1 0 1 0 1 0 1 0 1 0 1 0 1}
      - {series: 'farm_device_throttled{device="once"}', values: 0x15 1 0x10}
    alert_rule_test:
      - alertname: FarmDeviceThrottled
        eval_time: 25m
        exp_alerts:
          - exp_labels: {device: pi, severity: warning}
            exp_annotations: {summary: pi is often throttled. Check its cooling and power supply.}

  - name: hot by the sensor's own limit where it has one
    interval: 1m
    input_series:
      - {series: 'farm_device_temperature_celsius{device="near", sensor="soc"}', values: 77x15}
      - {series: 'farm_device_temperature_limit_celsius{device="near", sensor="soc"}', values: 80x15}
      - {series: 'farm_device_temperature_celsius{device="hardy", sensor="soc"}', values: 90x15}
      - {series: 'farm_device_temperature_limit_celsius{device="hardy", sensor="soc"}', values: 105x15}
      - {series: 'farm_device_temperature_celsius{device="plain", sensor="soc"}', values: 90x15}
      - {series: 'farm_device_temperature_celsius{device="plain", sensor="gpu"}', values: 60x15}
    alert_rule_test:
      - alertname: FarmDeviceHot
        eval_time: 15m
        exp_alerts:
          - exp_labels: {device: near, sensor: soc, severity: warning}
            exp_annotations: {summary: near is at 77 °C (soc). Check its cooling.}
          - exp_labels: {device: plain, sensor: soc, severity: warning}
            exp_annotations: {summary: plain is at 90 °C (soc). Check its cooling.}

  - name: a queue that is stuck, not one that is busy
    interval: 1m
    input_series:
      - {series: 'farm_lease_longest_wait_seconds{instance="stuck"}', values: 0+60x70}
      - {series: 'farm_lease_longest_wait_seconds{instance="busy"}', values: 600x70}
    alert_rule_test:
      - alertname: FarmQueueStuck
        eval_time: 70m
        exp_alerts:
          - exp_labels: {instance: stuck, severity: warning}
            exp_annotations:
              summary: A request has waited for over an hour. The status page shows who holds its device.

  - name: stale results, but not of a one-off workload or a drained device
    interval: 1m
    input_series:
      # The test's clock starts at 0, so these are 55 hours old.
      - {series: 'farm_benchmark_last_success_timestamp_seconds{device="idle", workload="a"}', values: -200000x20}
      - {series: 'farm_benchmark_last_success_timestamp_seconds{device="used", workload="a"}', values: -200000x20}
      - {series: 'farm_benchmark_last_success_timestamp_seconds{device="used", workload="b"}', values: 0x20}
      - {series: 'farm_benchmark_last_success_timestamp_seconds{device="shelved", workload="a"}', values: -200000x20}
      - {series: 'farm_device_state{device="shelved", state="drained"}', values: 1x20}
    alert_rule_test:
      - alertname: FarmResultsStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {device: idle, severity: warning}
            exp_annotations: {summary: idle has had no good result for two days. See `farm runs`.}

  - name: a lasting regression on real hardware
    interval: 5m
    input_series:
      - {series: 'farm_benchmark_latency_seconds{device="pi", workload="mm", variant="default"}', values: 1x59 1.5x30}
      - {series: 'farm_benchmark_latency_seconds{device="mild", workload="mm", variant="default"}', values: 1x59 1.1x30}
      - {series: 'farm_benchmark_latency_seconds{device="blip", workload="mm", variant="default"}', values: 1x79 2x10}
      - {series: 'farm_benchmark_latency_seconds{device="qemu", workload="mm", variant="default"}', values: 1x59 1.5x30}
      - {series: 'farm_benchmark_mark{device="qemu", workload="mm", variant="default", mark="emulated"}', values: 1x90}
    alert_rule_test:
      - alertname: FarmLatencyRegressed
        eval_time: 7h20m
        exp_alerts:
          - exp_labels: {device: pi, workload: mm, variant: default, severity: warning}
            exp_annotations: {summary: mm (default) on pi takes 1.5 times its usual time. See `farm history mm`.}
