---
apiVersion: ops.crossplane.io/v1alpha1
kind: Operation
metadata:
  labels:
    team: a
  name: rotate
  resourceVersion: "999"
spec:
  mode: Pipeline
  pipeline:
  - credentials:
    - name: login
      secretRef:
        name: login
        namespace: system
      source: Secret
    - name: nothing
      source: None
    functionRef:
      name: fn
    input:
      apiVersion: example.org/v1
      kind: Input
      size: 2
    requirements:
      requiredResources:
      - apiVersion: v1
        kind: ConfigMap
        matchLabels:
          use: me
        namespace: one
        requirementName: settings
      - apiVersion: v1
        kind: ConfigMap
        name: seen
        namespace: one
        requirementName: ops.crossplane.io/watched-resource
    step: one
status:
  appliedResourceRefs:
  - apiVersion: example.org/v1
    kind: Widget
    name: w
    namespace: one
  appliedResources: 1
  conditions:
  - lastTransitionTime: "2024-01-01T00:00:00Z"
    reason: PipelineSuccess
    status: "True"
    type: Succeeded
  - lastTransitionTime: "2024-01-01T00:00:00Z"
    reason: ValidPipeline
    status: "True"
    type: ValidPipeline
  - lastTransitionTime: "2024-01-01T00:00:00Z"
    reason: ReconcileSuccess
    status: "True"
    type: Synced
  pipeline:
  - output:
      context: {}
      given:
      - settings
      - seen
      observed: false
      user: ann
    step: one
---
apiVersion: example.org/v1
kind: Widget
metadata:
  name: w
  namespace: one
spec:
  size: 2
---
apiVersion: render.crossplane.io/v1beta1
kind: Result
message: 'Pipeline step "one": fine'
reason: RunPipelineStep
severity: Normal
---
apiVersion: render.crossplane.io/v1beta1
kind: Result
message: 'Pipeline step "one": careful'
reason: RunPipelineStep
severity: Warning
