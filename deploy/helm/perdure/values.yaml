image:
  repository: perdure # Build deploy/Dockerfile, and push it where the cluster can pull it.
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2

# A Secret that exists already. It holds PERDURE_DATABASE_URL, PERDURE_TOKEN and any provider's key.
# All its keys become the daemon's environment.
secretName: perdure

# Set one of these two. tlsSecretName is a kubernetes.io/tls Secret with a certificate for the Service's name.
# insecure is for when a mesh or proxy encrypts the traffic.
tlsSecretName: ""
insecure: false

# perdure.toml, without its [server] table.
config: |
  [agents.default]
  model = "local"

# More keys for [server], such as max_sessions or retention_days. Callback URLs and the webhook's links need public_url.
server: {}

# Files to put beside perdure.toml, by name, such as the modules that hold your tools.
files: {}

# More environment variables, by name, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

# How long a tool that has started may go on after a pod is told to stop.
drainSeconds: 25

# Without a volume, each pod has its own workspaces and restores them from the log.
workspaces:
  existingClaim: ""
  size: "" # Makes a ReadWriteMany claim, such as 20Gi. Uninstalling keeps it.
  storageClass: ""

# For agents that have the bash tool. See "The sandbox in a container" in docs/operations.md.
sandbox: false

# Workers, by the name of their pool. The first two keys are required.
workers: {}
#  billing:
#    tools: [billing] # As `perdure worker` takes them.
#    secretName: billing # It holds PERDURE_TOKEN, with the role work, and the tools' own secrets.
#    files: {} # Modules to put in its working folder, by name.
#    image: "" # The daemon's, unless you name one that has your packages. Its entrypoint is perdure.
#    caSecretName: "" # A Secret whose ca.crt signed the daemon's certificate, if that is not a public authority.
#    replicas: 1
#    concurrency: 10
#    drainSeconds: 25
#    env: {}
#    resources: {}

migrationJob: true

disruptionBudget:
  maxUnavailable: 1

# A PodMonitor, for the Prometheus Operator.
podMonitor: false

# The limit has room for one local model. If you use it, request as much; if you do not, 2Gi is enough.
resources:
  requests:
    cpu: 500m
    memory: 512Mi
  limits:
    memory: 6Gi

serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
