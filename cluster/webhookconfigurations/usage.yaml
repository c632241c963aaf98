# core init fills in where the webhook is served, and its certificate. The API
# server's defaults are spelled out so that init can tell when nothing differs.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: crossplane-no-usages
webhooks:
  - name: nousages.protection.crossplane.io
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: crossplane-webhooks, namespace: crossplane-system, port: 9443, path: /validate-no-usages}
    rules:
      - {operations: [DELETE], apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], scope: "*"}
    objectSelector:
      matchLabels: {crossplane.io/in-use: "true"}
    namespaceSelector: {}
    matchPolicy: Equivalent
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: 10
