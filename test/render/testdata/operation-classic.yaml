---
apiVersion: ops.crossplane.io/v1alpha1
kind: Operation
metadata:
  labels:
    team: a
  name: rotate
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
  pipeline:
  - output:
      context:
        key: 1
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
message: fine
severity: SEVERITY_NORMAL
step: one
---
apiVersion: render.crossplane.io/v1beta1
kind: Result
message: careful
severity: SEVERITY_WARNING
step: one
---
apiVersion: render.crossplane.io/v1beta1
fields:
  left: behind
kind: Context
