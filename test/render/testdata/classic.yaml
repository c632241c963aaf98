---
apiVersion: example.org/v1
kind: App
metadata:
  name: app
status:
  conditions:
  - lastTransitionTime: "2024-01-01T00:00:00Z"
    message: 'Unready resources: a'
    reason: Creating
    status: "False"
    type: Ready
  - lastTransitionTime: "2024-01-01T00:00:00Z"
    reason: Fine
    status: "True"
    type: Custom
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
    uid: ""
status:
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
  ownerReferences:
  - apiVersion: example.org/v1
    blockOwnerDeletion: true
    controller: true
    kind: App
    name: app
    uid: ""
spec:
  size: 2
---
apiVersion: render.crossplane.io/v1beta1
kind: Result
message: careful
severity: SEVERITY_WARNING
step: one
---
apiVersion: render.crossplane.io/v1beta1
fields:
  last: 1
kind: Context
