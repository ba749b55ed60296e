groups:
  - name: farm
    rules:
      - alert: FarmUnreachable
        expr: up{job="farm"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The farm at {{ $labels.instance }} cannot be scraped. Read its log."

      - alert: FarmFrozen
        expr: time() - farm_status_timestamp_seconds > 120
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The farm at {{ $labels.instance }} answers, but its state is old. Read its log."

      - alert: FarmInventoryInvalid
        expr: farm_inventory_valid == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The inventory's latest edit was not applied. The status page says why.

      - alert: FarmDeviceDown
        expr: |
          (farm_device_up == 0 or max without (state) (farm_device_state{state="quarantined"}))
          unless ignoring (state) farm_device_state{state="drained"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} is down or quarantined. Run `farm check -d {{ $labels.device }}`."

      - alert: FarmDeviceThrottled
        # Throttling comes and goes with the load, so an unbroken stretch would seldom be seen.
        expr: avg_over_time(farm_device_throttled[15m]) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} is often throttled. Check its cooling and power supply."

      - alert: FarmDeviceHot
        expr: |
          farm_device_temperature_celsius >= farm_device_temperature_limit_celsius - 5
          or (farm_device_temperature_celsius >= 85 unless farm_device_temperature_limit_celsius)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} is at {{ $value | humanize }} °C ({{ $labels.sensor }}). Check its cooling."

      - alert: FarmQueueStuck
        # A lease lasts an hour at most unless its client asks for more.
        expr: farm_lease_longest_wait_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A request has waited for over an hour. The status page shows who holds its device.

      - alert: FarmResultsStale
        # By device, because a workload that someone ran once stays in the metrics.
        expr: |
          time() - max without (workload, variant, engine, compute, parameters) (farm_benchmark_last_success_timestamp_seconds) > 2 * 86400
          unless ignoring (state) farm_device_state{state="drained"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} has had no good result for two days. See `farm runs`."

      - alert: FarmLatencyRegressed
        expr: |
          farm_benchmark_latency_seconds / quantile_over_time(0.5, farm_benchmark_latency_seconds[7d]) > 1.15
          unless ignoring (mark) farm_benchmark_mark{mark=~"emulated|cpu_opencl|cold_cache"}
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.workload }} ({{ $labels.variant }}) on {{ $labels.device }} takes
            {{ $value | humanize }} times its usual time. See `farm history {{ $labels.workload }}`.
