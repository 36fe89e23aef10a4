image:
  # Required. Build the image from deploy/Dockerfile.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Set one of url and volume.
repository:
  # s3://, gs:// or as://, with credentials from envFrom or the service account; or a path inside the image.
  url: ""
  # Any volume source, such as {persistentVolumeClaim: {claimName: models}}. It is mounted read-only.
  volume: {}
  subPath: ""

# More flags of `despina serve`.
args: []
env: []
envFrom: []

# Unused while autoscaling is enabled.
replicas: 2
resources:
  requests: {cpu: "1", memory: 1Gi}
gpus:
  count: 0
  # Or a MIG profile, such as nvidia.com/mig-1g.10gb.
  resource: nvidia.com/gpu
  runtimeClassName: ""
# The size of /dev/shm, which counts towards the memory limit as it is used.
sharedMemory: 1Gi

# A secret whose entry `keys` is the file for --api-key-file.
apiKeys:
  secretName: ""
  # The entry of that secret that holds the ServiceMonitor's key. List that key in `keys` with the right `metrics`.
  metricsEntry: ""
  # Serve the metrics without a key.
  anonymousMetrics: false
# A secret with tls.crt and tls.key, and with ca.crt if mutual.
tls:
  secretName: ""
  mutual: false

# How long the models may take to load.
startupSeconds: 600
shutdown:
  # Keep serving this long, while load balancers learn that the pod is going.
  delaySeconds: 10
  # Then give accepted requests this long.
  timeoutSeconds: 30
grpc:
  # Clients reconnect after this long, so that new replicas get traffic. 0 is never.
  maxConnectionAgeSeconds: 300
disruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  annotations: {}
serviceAccount:
  annotations: {}

# Needs the Prometheus adapter, with monitoring/adapter-values.yaml.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Keep it well above the models' max_queue_delay_microseconds, which counts as queue time.
  targetQueueMilliseconds: 20

# The first two need the Prometheus Operator, and the third Grafana's dashboard sidecar.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

podAnnotations: {}
podLabels: {}
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
nodeSelector: {}
tolerations: []
affinity: {}
