---
apiVersion: example.org/v1
kind: App
metadata:
  name: app
spec:
  crossplane:
    resourceRefs:
    - apiVersion: example.org/v1
      kind: Widget
      name: app-7a30a8277ed0
    - apiVersion: v1
      kind: ConfigMap
      name: given
status:
  conditions:
  - lastTransitionTime: "2024-01-01T00:00:00Z"
    reason: WatchCircuitClosed
    status: "True"
    type: Responsive
  - lastTransitionTime: "2024-01-01T00:00:00Z"
    reason: Fine
    status: "True"
    type: Custom
  - lastTransitionTime: "2024-01-01T00:00:00Z"
    reason: ReconcileSuccess
    status: "True"
    type: Synced
  - lastTransitionTime: "2024-01-01T00:00:00Z"
    message: 'Unready resources: a'
    reason: Creating
    status: "False"
    type: Ready
  url: x
---
apiVersion: v1
kind: ConfigMap
metadata:
  annotations:
    crossplane.io/composition-resource-name: a
  labels:
    crossplane.io/composite: app
  name: given
  ownerReferences:
  - apiVersion: example.org/v1
    blockOwnerDeletion: true
    controller: true
    kind: App
    name: app
    uid: e398e7d3-c54d-5ee5-9c99-36904f978ffd
status:
  conditions: null
  seen: true
---
apiVersion: example.org/v1
kind: Widget
metadata:
  annotations:
    crossplane.io/composition-resource-name: b
  generateName: app-
  labels:
    crossplane.io/composite: app
  name: app-7a30a8277ed0
  ownerReferences:
  - apiVersion: example.org/v1
    blockOwnerDeletion: true
    controller: true
    kind: App
    name: app
    uid: e398e7d3-c54d-5ee5-9c99-36904f978ffd
spec:
  size: 2
---
apiVersion: render.crossplane.io/v1beta1
kind: Result
message: 'Successfully selected composition: main'
reason: SelectComposition
severity: Normal
---
apiVersion: render.crossplane.io/v1beta1
kind: Result
message: 'Pipeline step "one": careful'
reason: ComposeResources
severity: Warning
---
apiVersion: render.crossplane.io/v1beta1
kind: Result
message: Composed resource "a" is not yet ready
reason: ComposeResources
severity: Normal
---
apiVersion: render.crossplane.io/v1beta1
fields:
  last: 1
kind: Context
