# An autoscaler sets the replicas of a workload that the Composition also sizes.
# The first repair is made, and from the second the field is the autoscaler's.
apiVersion: apiextensions.crossplane.io/v1alpha1
kind: DampingPolicy
metadata:
  name: yield-replicas
spec:
  priority: 10
  match: >-
    spin.cause == 'Fight' && resource.kind in ['Deployment', 'StatefulSet'] &&
    spin.fields == ['spec.replicas']
  when: spin.streak >= 1
  action: Yield
