# A pipeline that every Crossplane release from v1.20 on accepts.
metadata:
  name: apps
  labels: {tier: gold}
  annotations: {owner: platform}
spec:
  compositeTypeRef: {apiVersion: example.org/v1, kind: XApp}
  writeConnectionSecretsToNamespace: secrets
  pipeline:
  - step: render
    functionRef: {name: templates}
    input: {apiVersion: example.org/v1, kind: Input, replicas: 3}
    credentials:
    - {name: cloud, source: Secret, secretRef: {namespace: secrets, name: cloud}}
