# Argo CD or Flux keeps reverting a field. Neither side should win, so the
# repair is still made, but seldom.
apiVersion: apiextensions.crossplane.io/v1alpha1
kind: DampingPolicy
metadata:
  name: slow-gitops
spec:
  priority: 20
  match: >-
    spin.cause == 'Fight' &&
    spin.managers.exists(m, m.startsWith('argocd') || m == 'kustomize-controller')
  action: Backoff
  delay: backoff(duration('1m'), duration('1h'), spin.level)
