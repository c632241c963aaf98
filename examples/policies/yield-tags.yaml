# A provider adds tags of its own to a list that the Composition also sets. The
# list is left to the provider until the Composition's tags change.
apiVersion: apiextensions.crossplane.io/v1alpha1
kind: DampingPolicy
metadata:
  name: yield-tags
spec:
  priority: 10
  match: spin.cause == 'Fight' && spin.fields.all(f, f.endsWith('.tags'))
  action: Yield
