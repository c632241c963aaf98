apiVersion: apiextensions.crossplane.io/v1
kind: Composition
metadata:
  name: appconfig
spec:
  compositeTypeRef:
    apiVersion: example.org/v1
    kind: AppConfig
  mode: Pipeline
  pipeline:
  - step: configmaps
    functionRef:
      name: function-example
