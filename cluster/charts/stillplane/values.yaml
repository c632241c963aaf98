# Every name here but "monitoring" is also a value of Crossplane's chart.

image:
  # Required: where "make image PUSH=..." put the image.
  repository: ""
  # Empty means v and the chart's appVersion.
  tag: ""
  # Set this if the repository ends in a digest.
  ignoreTag: false
  pullPolicy: IfNotPresent
# Names of Secrets. Core also uses them to pull packages.
imagePullSecrets: []

# Core. Replicas beyond the first stand by, and need leaderElection.
replicas: 1
leaderElection: true
# Flags for "core start".
args: []
revisionHistoryLimit: null
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
hostNetwork: false
dnsPolicy: ""
resourcesCrossplane:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {cpu: 500m, memory: 1024Mi}
securityContextCrossplane: &restricted
  runAsUser: 65532
  runAsGroup: 65532
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
podSecurityContextCrossplane: {}
# Maps of names to values. A dot in a name becomes an underscore.
extraEnvVarsCrossplane: {}
extraEnvVarsCrossplaneInit: {}
# Lists, which may hold template expressions.
extraVolumesCrossplane: null
extraVolumeMountsCrossplane: null
sidecarsCrossplane: []
serviceAccount:
  # If false, core runs as the account called name.
  create: true
  name: ""
  customAnnotations: {}

# Packages that init installs.
provider:
  packages: []
  # Patterns for the default ManagedResourceActivationPolicy, which is made only once.
  defaultActivations: ["*"]
configuration:
  packages: []
function:
  packages: []
# A ConfigMap, and its key, with further CAs to trust for registries.
registryCaBundleConfig: {name: "", key: ""}

# Each cache is an emptyDir, unless it names a claim or a ConfigMap.
packageCache: {medium: "", sizeLimit: 20Mi, pvc: "", configMap: ""}
functionCache: {medium: "", sizeLimit: 512Mi, pvc: ""}

# An empty port is the default: 9443, 8080 and 8081.
webhooks: {enabled: true, port: ""}
metrics: {enabled: false, port: ""}
readiness: {port: ""}
service:
  customAnnotations: {}
secrets:
  customAnnotations: {}

rbacManager:
  # If false, you must grant core and providers the kinds that they use.
  deploy: true
  # Leave out the rules for Crossplane's own kinds in the roles for people.
  skipAggregatedClusterRoles: false
  replicas: 1
  leaderElection: true
  # Flags for "rbac start".
  args: []
  revisionHistoryLimit: null
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
resourcesRBACManager:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {cpu: 100m, memory: 512Mi}
securityContextRBACManager: *restricted
podSecurityContextRBACManager: {}
extraEnvVarsRBACManager: {}

# For both Deployments.
deploymentStrategy: RollingUpdate
priorityClassName: ""
runtimeClassName: ""
customAnnotations: {}
# For every object.
customLabels: {}
# Further objects to install, which may hold template expressions.
extraObjects: []

# The labels are those that your Grafana or Prometheus selects by.
monitoring:
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
  # A PrometheusRule, for the Prometheus Operator.
  alerts:
    enabled: false
    labels: {}
  # A PodMonitor, for the same. It needs metrics.enabled.
  podMonitor:
    enabled: false
    labels: {}
