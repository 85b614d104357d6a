image:
  repository: walferry  # where you pushed the image of deploy/Dockerfile
  tag: ""  # default: the chart's appVersion
  pullSecrets: []

# One instance streams, and the other takes over. Each needs a WAL sender.
replicas: 2

# Settings of walferry.yaml that all connectors share.
shared: {}
# Each connector's own settings, by its name. Their tables must not overlap. See example-values.yaml.
# A whole config file serves too: --set-file connectors.shop-1=shop-1.yaml
connectors: {}

# An existing Secret. Each key becomes a file, for ${file:/run/secrets/walferry/KEY}, and may be rotated.
secretName: ""

spool:
  maxBytes: 8GB
  sizeLimit: 10Gi  # above maxBytes, since backfills and sweeps keep files there too

resources:
  requests: {cpu: 250m, memory: 192Mi}
  limits: {memory: 256Mi}

podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "9187"
nodeSelector: {}
tolerations: []
