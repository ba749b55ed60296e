name: tvm-farm

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  farm:
    <<: *confined
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    # Prometheus reaches it as "farm". Under any other name but localhost, it does not answer.
    command: [serve, --listen, "0.0.0.0:9890", --allow-host, farm]
    # Something must reap the processes that Ray leaves.
    init: true
    # Ray keeps its objects in /dev/shm, of which Docker gives 64 MB.
    shm_size: 2gb
    stop_grace_period: 60s
    ulimits:
      nofile: 65536
    ports: ["127.0.0.1:9890:9890"]
    volumes:
      # The folder, not the file: an editor replaces the file, and a mount would keep the old one.
      - ${FARM_LAB:?set it to the folder that holds inventory.yaml}:/lab:ro
      - farm-home:/var/lib/tvm-farm
      - farm-cache:/var/cache/tvm-farm

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for the admin user}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/farm.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/farm.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/farm.json:ro
      - grafana:/var/lib/grafana

volumes:
  farm-home:
  farm-cache:
  prometheus:
  grafana:
